"""Local training for one client or a pool. Clients in one call share no statistics and no failures."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset, TensorDataset

from shufflefl_mq.aggregation.model_update import ModelUpdateEncoder, TrainingResult
from shufflefl_mq.errors import UserError
from shufflefl_mq.logs import get_logger
from shufflefl_mq.protocol.layout import Weights, unflatten_weights, validate_weight_count
from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.protocol.table_schema import Table
from shufflefl_mq.training.data.samples import Samples, count_samples, describe_row, prepare_samples
from shufflefl_mq.training.gradients.grouped import GroupedGradients, estimate_overhead_bytes
from shufflefl_mq.training.gradients.isolated import IsolatedGradients, assign_lanes
from shufflefl_mq.training.gradients.network import Network
from shufflefl_mq.training.local_training import ClientInput, GradientComputer, LocalTraining
from shufflefl_mq.training.model import seed_from_entropy, validate_tensors
from shufflefl_mq.training.out_of_memory import raise_if_out_of_memory, suppress_user_errors
from shufflefl_mq.training.projection import project_updates
from shufflefl_mq.training.state import ClientState, decode_client_state
from shufflefl_mq.training.task import Task
from shufflefl_mq.training.validation import DataIssue, DataValidator, describe_error

log = get_logger(__name__)

# On a CPU the clients of one call should fit in the last-level cache. An accelerator needs far more.
_CPU_BYTES = 32 << 20
_ACCELERATOR_BYTES = 1 << 30
_CALL_COPIES = 3  # A call holds about this many copies of each client's model.
_MAX_CLIENTS_PER_CALL = 512
_MAX_ISSUES_SHOWN = 5
_DATA_ERROR = "the task cannot train on this data"
_EMPTY_STATE = decode_client_state(None)
_EMPTY_CLIENT_INPUT = ClientInput(prepare_samples(TensorDataset(torch.empty(0))), _EMPTY_STATE)
type _SetupErrors = dict[int, tuple[str, Exception]]  # By index in the call: a short cause, and the error.
type _Clients = Sequence[int | None]  # None is an empty lane.
type _States = Sequence[bytes | None]


class ClientPredictions(NamedTuple):
    """A model's outputs on one client's rows."""

    outputs: torch.Tensor
    targets: torch.Tensor
    get_offset: Callable[[], float]  # The output of zero weights on dummy inputs, which is the same for every client.
    has_data: bool


class Trainer:
    """Trains the clients that own `datasets`. It is not thread-safe.

    A dataset of None is an unassigned key: its updates are NaN, which is not a failure, and it has no state.
    Without `always_save_states`, `train` returns empty states unless the next call needs them.

    With `isolates_clients`, no bit of a client's result depends on another client or on its presence in the call:
    every matrix has a fixed number of lanes, and the client's index determines its lane. Only a simulation, which
    gives no privacy guarantee, may disable that to group clients by size.
    """

    def __init__(
        self,
        task: Task,
        datasets: Sequence[Dataset[Any] | None],
        settings: TrainingSettings,
        *,
        device: str = "cpu",
        always_save_states: bool = True,
        isolates_clients: bool = True,
        describe_client: Callable[[int], str] = "client {}".format,
        dummy_dataset: Dataset[Any] | None = None,
    ) -> None:
        self._datasets, self._settings, self._describe_client = datasets, settings, describe_client
        self._device, self._isolates_clients, self._dummy_dataset = device, isolates_clients, dummy_dataset
        self._always_save_states = always_save_states
        self.failure_counts = Counter[str]()
        """The number of failed updates, by cause."""
        self._excluded_clients: dict[int, str] = {}
        self._clients_with_data = [client for client, dataset in enumerate(datasets) if dataset is not None]
        self._load_task(task)

    def _load_task(self, task: Task) -> None:
        self._task, settings, device = task, self._settings, self._device
        self.network = network = Network(task, device, isolates_clients=self._isolates_clients)
        max_bytes = _CPU_BYTES if torch.device(device).type == "cpu" else _ACCELERATOR_BYTES
        # The shared part of a personal model is reset in each call, so most tasks need no state.
        has_statistics = network.saved_buffers - network.fixed_buffers
        self._needs_state = bool(settings.warm_start or network.personal_parameters or has_statistics)
        self._saves_states = self._always_save_states or self._needs_state
        self.layout = network.layout
        self.batch_size = min(max(max_bytes // (_CALL_COPIES * network.client_bytes), 1), _MAX_CLIENTS_PER_CALL)
        """The number of clients to pass to one call."""
        self._max_resident_bytes = 0
        if torch.device(device).type == "cuda":  # Its speed, and so its best group size, grows with its memory.
            max_bytes = torch.cuda.get_device_properties(device).total_memory // 4
            # In a deployment, other clients' sizes must not decide where a client's rows are.
            self._max_resident_bytes = 0 if self._isolates_clients else max_bytes
        self._gradient_computer: GradientComputer = GroupedGradients(network, max_bytes)
        self._lane_count: int | None = None
        if self._isolates_clients:
            # Work on empty lanes then costs about as much as starting two passes. The number of keys is public.
            group_bytes = 2 * estimate_overhead_bytes(max_bytes)
            self._lane_count = max(min(group_bytes // network.client_bytes, self.batch_size, len(self._datasets)), 1)
            self._gradient_computer = IsolatedGradients(network, group_bytes, self._lane_count)
        self._prepare_samples = partial(prepare_samples, features=task.features, collate=task.collate)
        self._dummy_samples = None if self._dummy_dataset is None else self._prepare_samples(self._dummy_dataset)
        self._samples_by_client: dict[int, Samples] = {}

    def bind_table(self, table: Table | None) -> None:
        """Use the encoding of `table` from now on."""
        if (task := self._task.bind_table(table)) is not self._task:
            self._load_task(task)

    def read_table_rows(self, client: int, column_count: int) -> NDArray[np.float64]:
        """Return a client's raw inputs, with the target as last column. Invalid data gives no rows."""
        if (dataset := self._datasets[client]) is not None and client not in self._excluded_clients:
            with suppress_user_errors(), self.reseed_torch():  # `train` reports the error.
                samples = prepare_samples(dataset)
                rows = np.column_stack(samples.select_rows(range(len(samples))).tensors).astype(np.float64)
                return rows.reshape(len(samples), column_count)
        return np.empty((0, column_count))

    def validate_data(self, *, for_training: bool = True) -> None:
        """Raise `UserError` if any row of any client is invalid. Call it before any budget is spent."""
        if for_training:
            self.validate_row_counts()
        validator = self._create_validator()
        issues = validator.find_issues(validator.screen_clients(self._clients_with_data))
        # Reversed, so that each cause is reported for its first client.
        if lines := {issue.cause: self._describe_issue(issue) for issue in [*islice(issues, _MAX_ISSUES_SHOWN)][::-1]}:
            raise UserError("\n".join(f"{_DATA_ERROR}: {line}" for line in reversed(lines.values())))

    def validate_row_counts(self) -> None:
        """Raise `UserError` if no batch has enough rows for the loss to have a gradient."""
        if cause := self._create_validator().find_row_count_error(self._clients_with_data):
            raise UserError(f"{_DATA_ERROR}: {cause}")

    def exclude_invalid_clients(self) -> list[int]:
        """Exclude and return the clients with invalid data. After the first report, stopping would leak."""
        try:
            self.validate_row_counts()
        except UserError as error:
            if self._settings.batch_size == 1:  # A public setting. A person's row count must not decide.
                raise
            log.error("these reports have zero updates", reason=str(error))
        for issue in self._create_validator().find_issues(self._clients_with_data):
            self._excluded_clients[issue.client_index] = reason = self._describe_issue(issue)
            log.error("bad data, so these reports have zero updates", reason=reason)
        self._clients_with_data = [client for client in self._clients_with_data if client not in self._excluded_clients]
        return sorted(self._excluded_clients)

    def find_stale_layers(self) -> list[str]:
        """List the layers whose buffers change in training. The global model keeps their initial values."""
        network, changed = self.network, []
        for client in range(len(self._datasets) if network.saved_buffers else 0):
            with suppress_user_errors():  # Any client's batch suffices, and `train` reports the error.
                _, batch = next(self._get_samples(client).iterate_batches(self._settings.batch_size))
                changed = network.dry_run(batch).changed_buffers
                break
        names = dict.fromkeys(name.rpartition(".")[0] for name in changed if name in network.saved_buffers)
        return [f"{name or 'the model'} ({type(network.module.get_submodule(name)).__name__})" for name in names]

    def warm_up(self, weights: Weights) -> None:
        """Load all data and probe the model, so that the first call of `train` is no slower than later ones."""
        for client in range(len(self._datasets)):
            with suppress_user_errors():  # `train` reports the error.
                self._get_samples(client)
        clients = range(min(len(self._datasets), self._lane_count or self.batch_size))
        self._create_local_training(weights, clients, [None] * len(clients))[0].compute_updates(save_states=False)

    def train(
        self, weights: Weights, clients: Sequence[int], states: _States, encoder: ModelUpdateEncoder | None = None
    ) -> TrainingResult:
        """Compute the update of each of `clients` from the global `weights` and its saved state, and project it."""
        if not self._lane_count:
            return self._train_lanes(weights, clients, states, encoder)
        width = encoder.policy.update_length if encoder else self.network.shared_parameter_count
        updates, losses, last_column = (np.empty((len(clients), *shape), np.float32) for shape in ([width], [], [1]))
        result = TrainingResult(updates, [b""] * len(clients), losses, {}, last_column if encoder else None)
        for index_by_lane, lane_clients, lane_states in self._split_lane_groups(clients, states):
            with self.reseed_torch():
                group = self._train_lanes(weights, lane_clients, lane_states, encoder)
            result.failures.update({index_by_lane[lane]: cause for lane, cause in group.failures.items()})
            for lane, index in index_by_lane.items():
                updates[index], losses[index] = group.updates[lane], group.losses[lane]
                result.states[index] = group.states[lane]
                if group.last_column is not None:
                    last_column[index] = group.last_column[lane]
        return result

    def personalise(
        self,
        weights: Weights,
        clients: Sequence[int],
        states: _States,
        *,
        local_only: bool = False,
        use_all_rows: bool = False,
    ) -> list[bytes]:
        """Return each client's state after fine-tuning from `weights`, or after `local_only` training from them.

        Without `use_all_rows`, a client with many batches uses a random subset of its rows.
        """
        results = [b""] * len(clients)
        for index_by_lane, lane_clients, lane_states in self._split_lane_groups(clients, states):
            with self.reseed_torch():
                training, setup_errors = self._create_local_training(weights, lane_clients, lane_states)
                new_states = training.fine_tune(local_only=local_only, use_all_rows=use_all_rows)
            self._handle_failures(training, setup_errors, lane_clients, lane_states, new_states)
            for lane, index in index_by_lane.items():
                results[index] = new_states[lane]
        return results

    def predict_rows(self, weights: Weights, client: int, state: bytes | None) -> ClientPredictions:
        """Apply `weights` and the client's personal layers to one random batch. Without data, use dummy data."""
        network, has_data = self.network, True
        try:
            samples = self._get_samples(client)
        except UserError:
            samples, has_data = self._make_dummy_client(client).samples, False
        batch = samples.select_rows(
            np.random.default_rng().permutation(len(samples))[: self._settings.batch_size].tolist()
        )
        shared = {name: torch.tensor(array) for name, array in unflatten_weights(self.layout, weights).items()}

        def get_offset() -> float:
            zeros = {name: torch.zeros_like(tensor) for name, tensor in network.parameters.items()}
            return float(network.compute_outputs(batch.make_dummy_batch(2), zeros).mean())

        outputs = network.compute_outputs(batch, self._decode_state(state).tensors | shared)
        return ClientPredictions(outputs, batch.targets, get_offset, has_data)

    def _split_lane_groups(
        self, clients: Sequence[int], states: _States
    ) -> Iterator[tuple[dict[int, int], _Clients, _States]]:
        """Yield, for each `LocalTraining`: the index in `clients` of each occupied lane, its clients and its states."""
        keys = clients if self._lane_count else range(len(clients))
        for index_by_lane in assign_lanes(keys, self._lane_count or self.batch_size):
            indices = [index_by_lane.get(lane) for lane in range(self._lane_count or len(index_by_lane))]
            lane_clients = [None if index is None else clients[index] for index in indices]
            yield index_by_lane, lane_clients, [None if index is None else states[index] for index in indices]

    def reseed_torch(self) -> AbstractContextManager[None]:
        """Return a context in which torch's random numbers do not depend on how many other clients have drawn."""
        return seed_from_entropy(self.network.device) if self._lane_count else nullcontext()

    def _train_lanes(
        self, weights: Weights, clients: _Clients, states: _States, encoder: ModelUpdateEncoder | None
    ) -> TrainingResult:
        training, setup_errors = self._create_local_training(weights, clients, states)
        updates, new_states = training.compute_updates(save_states=self._saves_states)
        assert training.initial_losses is not None
        failures = self._handle_failures(training, setup_errors, clients, states, new_states)
        self.failure_counts.update(failures.values())
        updates, losses = updates.contiguous(), training.initial_losses
        updates[list(training.errors)] = losses[list(training.errors)] = torch.nan
        last_column = updates[:, -1:].cpu().numpy() if encoder else None
        vectors = project_updates(encoder, updates) if encoder else updates.cpu().numpy()
        return TrainingResult(vectors, new_states, losses.cpu().numpy(), failures, last_column)

    def _create_local_training(
        self, weights: Weights, clients: _Clients, states: _States
    ) -> tuple[LocalTraining, _SetupErrors]:
        """Load the clients' inputs. A client whose inputs fail trains on dummy data, and its result is discarded."""
        validate_weight_count(self.layout, weights)
        inputs, setup_errors = [_EMPTY_CLIENT_INPUT] * len(clients), {}
        for index, (client, state) in enumerate(zip(clients, states, strict=True)):
            if client is None:
                continue
            cause = "bad data"
            try:
                samples, cause = self._get_samples(client), "a damaged saved model"
                inputs[index] = ClientInput(samples, self._decode_state(state))
            except Exception as error:  # noqa: BLE001 - the user's code may raise anything
                raise_if_out_of_memory(error)
                inputs[index], setup_errors[index] = self._make_dummy_client(client), (cause, error)
        start = torch.tensor(weights, dtype=torch.float32, device=self.network.device)
        return LocalTraining(self._gradient_computer, self._settings, start, inputs), setup_errors

    def _make_dummy_client(self, client: int) -> ClientInput:
        """Use `dummy_dataset`, or else another client's data, so that timing does not reveal an unassigned key."""
        if self._dummy_samples is not None:
            return ClientInput(self._dummy_samples, _EMPTY_STATE)
        with suppress_user_errors():  # No client has valid rows, or `train` reports the other client's error.
            other_client = self._clients_with_data[client % len(self._clients_with_data)]
            return ClientInput(self._get_samples(other_client), _EMPTY_STATE)
        return _EMPTY_CLIENT_INPUT

    def _handle_failures(
        self, training: LocalTraining, errors: _SetupErrors, clients: _Clients, states: _States, new_states: list[bytes]
    ) -> dict[int, str]:
        """Log each failure, restore that client's entry of `new_states` from `states`, and return the short causes."""
        causes = {index: cause for index, (cause, _) in errors.items()}
        training.errors.update({index: error for index, (_, error) in errors.items()})
        for index, error in sorted(training.errors.items()):
            new_states[index] = states[index] or b""
            if (client := clients[index]) is None or self._datasets[client] is None:
                causes.pop(index, None)
                continue
            log.warning("training failed, so this update is zero", client=client, reason=describe_error(error))
            is_overflow = isinstance(error, FloatingPointError)
            causes.setdefault(index, "NaN or infinity" if is_overflow else type(error).__name__)
        return causes

    def _get_samples(self, client: int) -> Samples:
        if client in self._excluded_clients:
            raise UserError(self._excluded_clients[client])
        if client not in self._samples_by_client:
            dataset = self._datasets[client]
            if dataset is None or not count_samples(dataset):
                raise UserError("the data has no rows")
            with self.reseed_torch():
                samples = self._prepare_samples(dataset)
            if self._max_resident_bytes and torch.cuda.memory_allocated(self._device) < self._max_resident_bytes:
                samples = samples.copy_inputs_to(self._device)
            self._samples_by_client[client] = samples
        return self._samples_by_client[client]

    def _decode_state(self, state: bytes | None) -> ClientState:
        if not self._needs_state:
            return _EMPTY_STATE
        saved = decode_client_state(state)
        validate_tensors(self.network.parameters | self.network.buffers, saved.tensors)
        return saved

    def _create_validator(self) -> DataValidator:
        return DataValidator(self.network, self._settings.batch_size, self._get_samples)

    def _describe_issue(self, issue: DataIssue) -> str:
        dataset = self._datasets[issue.client_index]
        row = "" if issue.row_index is None or dataset is None else f", {describe_row(dataset, issue.row_index)}"
        return f"{self._describe_client(issue.client_index)}{row}: {issue.cause}"
