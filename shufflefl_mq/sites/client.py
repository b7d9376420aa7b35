"""The `Client` API, for joining a deployed run."""

import asyncio
import math
from collections.abc import Sequence
from itertools import cycle, islice
from numbers import Real
from pathlib import Path

# Torch is imported only to train or to build a model.
lazy from torch import nn

from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.client.budget_usage import BudgetUsage, get_budget_usage
from shufflefl_mq.parties.client.consent import check_consent, check_policy
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.parties.client.report_schedule import warn_if_unpaced
from shufflefl_mq.parties.client.service import ClientPool
from shufflefl_mq.parties.runtime.party_files import load_validated_invitation
from shufflefl_mq.parties.runtime.renewable_transport import RenewableTransport
from shufflefl_mq.parties.runtime.runner import await_shielded, run_blocking
from shufflefl_mq.privacy.composition import ComposedBudget
from shufflefl_mq.protocol.messages.models import RoundKind
from shufflefl_mq.protocol.table_metadata import apply_metadata
from shufflefl_mq.storage.model_files import write_client_base
lazy from shufflefl_mq.evaluation.private import EvaluationEncoder
lazy from shufflefl_mq.sites.datasets import DataInput
lazy from shufflefl_mq.sites.participant import DataSummary, Participant
lazy from shufflefl_mq.tasks.loader import load_task, resolve_task
lazy from shufflefl_mq.training.frozen import collect_base_tensors, validate_frozen_weights
lazy from shufflefl_mq.training.model import build_personal_model
lazy from shufflefl_mq.training.task import Task

EpsilonSpec = float | Sequence[float]


def assign_target_epsilons(epsilon: EpsilonSpec, client_count: int, argument_name: str = "epsilon") -> list[float]:
    """Validate `epsilon`, and assign its values to `client_count` clients round-robin."""
    values = [epsilon] if isinstance(epsilon, Real | float | int) else list(epsilon)
    if not values or not all(isinstance(value, Real) and 0 < value < math.inf for value in values):
        span = "the whole run" if argument_name == "epsilon" else "all runs together"
        raise UserError(f"{argument_name}: must be a finite number above 0, the maximum for {span}; got {epsilon!r}")
    return [float(value) for value in islice(cycle(values), client_count)]


class Client:
    """One client, a pool of clients or a site, in a deployed run. Reading its models needs no `data` or `epsilon`.

    Args:
        task: The run's `Task`, or its name as for `shufflefl client --task`. None uses the run's table description.
        data: One client's `Dataset`, or a path as for `--data`. For a site, its table's path or a mapping from each
            person's id to their `Dataset`. For a pool without ids, a list, always in the order of its keys.
        epsilon: The maximum whole-run epsilon that the data's owner accepts. A pool without ids may pass a list,
            which is assigned round-robin.
        state: The directory from `shufflefl keygen client`, with its invitation.
        device: The torch device to train on. Noise is always sampled on the CPU.
        trust_shuffler: Join a run with one shuffler, against which only `local_epsilon` holds.
        trust_clients: Join a run whose `colluding` is weaker than "all", so that the budget relies on other clients.
        person: The table's id column. The first report fixes it, and it is then the default.
        total_epsilon: The maximum that a person may spend over all of this directory's runs. It is stored, and
            defaults to the first run's `epsilon`. Later runs cost least if it is set from the start.
        delta: The maximum delta that the data's owner accepts, and the total's delta. It is stored; initially 1e-5.
        skip_bad_data: Has no effect: an error in a row never stops a client.
    """

    def __init__(
        self,
        task: Task | str | None = None,
        data: DataInput | None = None,
        *,
        epsilon: EpsilonSpec | None = None,
        state: Path | str = "client",
        device: str = "cpu",
        trust_shuffler: bool = False,
        trust_clients: bool = False,
        person: str | None = None,
        total_epsilon: EpsilonSpec | None = None,
        delta: float | None = None,
        skip_bad_data: bool = False,
    ) -> None:
        self._task = load_task(task) if isinstance(task, str) else task
        self._data, self._person, self._trusts_clients = data, person, trust_clients
        self._state_directory, self._device, self._trusts_shuffler = Path(state), device, trust_shuffler
        self._epsilons = {"epsilon": epsilon, "total_epsilon": total_epsilon}
        for name, value in self._epsilons.items():
            if value is not None:
                assign_target_epsilons(value, 1, name)
        if delta is not None and not (isinstance(delta, Real) and 0 < delta < 1):
            raise UserError(f"delta: must be a number above 0 and below 1, such as 1e-5; got {delta!r}")
        self._delta = None if delta is None else float(delta)

    @property
    def task(self) -> Task:
        """The `task` argument, or else that of the run's table, with the encoding of the most recently joined run."""
        with Ledger(self._state_directory, lock=False) as ledger:
            if run := ledger.find_run():
                return resolve_task(self._task, apply_metadata(run.table, ledger.metadata))
            return self._task or resolve_task(None, load_validated_invitation(ledger).run.table)

    def check(self) -> DataSummary:
        """Raise `UserError` for any error in the data, even one that `run` only logs. It spends and stores nothing."""
        with Ledger(self._state_directory, lock=False) as ledger:
            participant = self._create_participant(ledger)
            participant.validate_data()
            return participant.summarise_data()

    def run(self, *, once: bool = False) -> None:
        """Train, report and personalise until the run ends. After a stop, resume from the stored state.

        Args:
            once: Only send the report that is due or was missed, or receive the final model, and return. An unreachable
                broker then raises `ConnectionError` instead of being retried.
        """
        run_blocking(lambda: self.run_async(once=once))

    async def run_async(self, *, once: bool = False) -> None:
        """Do `run` on the caller's event loop. Cancellation finishes the current report first, without blocking.

        Args:
            once: As for `run`.
        """
        with Ledger(self._state_directory) as ledger:
            pool = await await_shielded(asyncio.to_thread(self._join_run, ledger))
            await (pool.run_once() if once else pool.run())

    def personal_model(self, client: int | str = 0) -> nn.Module:
        """Return the newest personal model, during the run or after it.

        Args:
            client: The person's id at a site, and otherwise the key's index, from 0.
        """
        with Ledger(self._state_directory, lock=False) as ledger:
            if ledger.person_column is not None or isinstance(client, str):
                client = ledger.get_key_index(client)
            return build_personal_model(self.task, ledger.get_personal_state(client))

    def site_model(self) -> nn.Module:
        """Return the final global model, fine-tuned on all of a site's rows. It is not private."""
        with Ledger(self._state_directory, lock=False) as ledger:
            return build_personal_model(self.task, ledger.get_site_state())

    def spending(self) -> list[BudgetUsage]:
        """Return the privacy level and the budget spent and remaining, for each distinct epsilon."""
        with Ledger(self._state_directory, lock=False) as ledger:
            return get_budget_usage(ledger.get_snapshot())

    def totals(self) -> list[ComposedBudget]:
        """Return the budget reserved over all runs, its limit and its threat model, for each distinct history."""
        with Ledger(self._state_directory, lock=False) as ledger:
            return ledger.compose_budgets()

    def _join_run(self, ledger: Ledger) -> ClientPool:
        invitation, key_count = load_validated_invitation(ledger), len(ledger.get_public_keys())
        run = invitation.run
        epsilons, limits = (self._assign_epsilons(name, key_count) for name in self._epsilons)
        if epsilons is None:
            raise UserError("epsilon: needed to take part, as the maximum that you accept for the whole run")
        check_consent(ledger, invitation, epsilons, trust_shuffler=self._trusts_shuffler)
        delta = check_policy(ledger, run, trust_clients=self._trusts_clients, delta=self._delta)
        ledger.check_total_budget(run, epsilons, limits, trust_shuffler=self._trusts_shuffler, delta=delta)
        participant = self._create_participant(ledger)
        participant.join_run(epsilons, limits, trust_shuffler=self._trusts_shuffler, delta=delta)
        write_client_base(self._state_directory, collect_base_tensors(participant.task))
        warn_if_unpaced(run)
        transport, on_final = RenewableTransport(self._state_directory, invitation), participant.fine_tune_site_model
        encoders = {RoundKind.EVALUATION: EvaluationEncoder(run, participant.trainer, ledger.get_personal_states)}
        return ClientPool(run, ledger, transport, participant.trainer, epsilons, encoders=encoders, on_final=on_final)

    def _create_participant(self, ledger: Ledger) -> Participant:
        if self._data is None:
            raise UserError("data: needed to take part")
        run = load_validated_invitation(ledger).run
        participant = Participant(ledger, run, self._task, self._data, person_column=self._person, device=self._device)
        validate_frozen_weights(participant.task, run.frozen)
        return participant

    def _assign_epsilons(self, argument_name: str, key_count: int) -> list[float] | None:
        if (value := self._epsilons[argument_name]) is None:
            return None
        if not isinstance(value, Real | float | int) and len(value) > key_count:
            clients = f"{key_count} client{'s' * (key_count > 1)}"
            raise UserError(f"{argument_name}: {len(value)} values are too many for {clients}")
        return assign_target_epsilons(value, key_count, argument_name)
