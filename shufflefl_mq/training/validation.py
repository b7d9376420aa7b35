"""Finds the rows that a task cannot train on. It uses only the initial model, and never a published one."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shufflefl_mq.errors import UserError
from shufflefl_mq.training.data.batch import Batch, concatenate_batches
from shufflefl_mq.training.data.samples import Samples
from shufflefl_mq.training.gradients.network import Network
from shufflefl_mq.training.out_of_memory import raise_if_out_of_memory, suppress_user_errors

type _ClientBatch = tuple[int, Batch]

_SCREENING_BATCH_ROWS = 16  # Few enough for a large model. A small model's batches are pooled again.
_POOL_BYTES = 16 << 20


class DataIssue(NamedTuple):
    """An error in a client's data. `row_index` is None if no single row causes it."""

    client_index: int
    row_index: int | None
    cause: str


def describe_error(error: Exception) -> str:
    """Return the message of `error`, with its type unless it is a `UserError`."""
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"


class DataValidator:
    """Runs every row forward and backward."""

    def __init__(self, network: Network, batch_size: int, get_samples: Callable[[int], Samples]) -> None:
        self._network, self._batch_size, self._get_samples = network, batch_size, get_samples
        self._max_pool_elements = 0.0

    def find_issues(self, clients: Iterable[int]) -> Iterator[DataIssue]:
        """Yield each client's first issue, on batches of the training size. No other client's data affects it."""
        for client in clients:
            try:
                samples = self._get_samples(client)
                for rows, batch in samples.iterate_batches(self._batch_size):
                    if cause := self._find_batch_error(batch):
                        yield DataIssue(client, *find_invalid_row(samples, rows, cause, self._find_batch_error))
                        break
            except Exception as error:  # noqa: BLE001 - the user's code may raise anything
                raise_if_out_of_memory(error)
                yield DataIssue(client, None, describe_error(error))

    def find_row_count_error(self, clients: Iterable[int]) -> str | None:
        """Return an error message if every batch has one row and the loss has no gradient on one dummy row."""
        batch = None
        for client in clients:
            with suppress_user_errors():  # `find_issues` reports the error.
                samples = self._get_samples(client)
                if min(len(samples), self._batch_size) > 1:
                    return None
                batch = batch or samples.select_rows([0]).make_dummy_batch(2)
        cause = "training.batch_size is 1" if self._batch_size == 1 else "every client has one row"
        network = self._network
        with suppress_user_errors():  # The model may reject dummy rows.
            if batch and network.loss.infer_semantics(network.dry_run(batch)[0], batch.targets)[1].needs_several_rows():
                return (
                    "the loss compares the rows of a batch, as Cox's partial likelihood and ranking losses do, but "
                    f"{cause}, so every gradient is zero; "
                    "use a loss with a term for each row, such as a Weibull or discrete-time likelihood"
                )
        return None

    def screen_clients(self, clients: Iterable[int]) -> Iterator[int]:
        """Yield the clients to pass to `find_issues`. Small clients share a pass, for speed.

        A client's result can depend on its neighbours, so use it only to reject a directory as a whole.
        """
        seen = set()
        for client in self._screen_pooled_batches(clients):
            if client not in seen:
                seen.add(client)
                yield client

    def _screen_pooled_batches(self, clients: Iterable[int]) -> Iterator[int]:
        pools: dict[Hashable, list[_ClientBatch]] = defaultdict(list)
        element_counts: dict[Hashable, int] = defaultdict(int)
        accepts_one_row = False
        for client in clients:
            try:
                samples = self._get_samples(client)
                for _, batch in samples.iterate_batches(_SCREENING_BATCH_ROWS):
                    # Collated batches cannot be concatenated. A pool would hide that BatchNorm rejects one row.
                    if samples.is_collated or (batch.row_count == 1 and not accepts_one_row):
                        failing = list(self._find_failing_clients([(client, batch)]))
                        accepts_one_row |= batch.row_count == 1 and not failing
                        yield from failing
                        continue
                    pools[batch.signature].append((client, batch))
                    element_counts[batch.signature] += batch.element_count
                    if element_counts[batch.signature] >= self._max_pool_elements:
                        del element_counts[batch.signature]
                        yield from self._find_failing_clients(pools.pop(batch.signature))
            except Exception as error:  # noqa: BLE001 - `find_issues` reports the error
                raise_if_out_of_memory(error)
                yield client
        for pool in pools.values():
            yield from self._find_failing_clients(pool)

    def _find_failing_clients(self, pool: Sequence[_ClientBatch]) -> Iterator[int]:
        if len(pool) == 1:
            yield from (client for client, batch in pool if self._find_batch_error(batch))
        elif self._find_batch_error(concatenate_batches([batch for _, batch in pool])):
            yield from self._find_failing_clients(pool[: len(pool) // 2])
            yield from self._find_failing_clients(pool[len(pool) // 2 :])

    def _find_batch_error(self, batch: Batch) -> str | None:
        network = self._network
        try:
            outputs, working_bytes, _ = network.dry_run(batch)
            self._max_pool_elements = _POOL_BYTES * batch.element_count / working_bytes
            cause = network.loss.find_target_error(outputs, batch.targets)
            if cause := cause or self._find_label_shift_error(outputs, batch):
                return cause
            gradients, loss = network.compute_initial_gradients([batch])
        except Exception as error:  # noqa: BLE001 - the user's code may raise anything
            raise_if_out_of_memory(error)
            return describe_error(error)
        if not all(tensor.sum().isfinite() for tensor in gradients):
            return find_non_finite_value(batch) or "the gradient is NaN or infinite; scale the inputs and targets"
        return None if loss.isfinite() else find_non_finite_value(batch)

    def _find_label_shift_error(self, outputs: Tensor, batch: Batch) -> str | None:
        """A Hugging Face language model shifts its labels inside its own loss, which the task's loss replaces."""
        module, loss, inputs = self._network.module, self._network.loss, batch.inputs
        tokens = inputs.get("input_ids") if isinstance(inputs, dict) else None
        if tokens is None or tokens.shape != batch.targets.shape or not getattr(module, "can_generate", bool)():
            return None
        is_scored = batch.targets != loss.ignore_index
        if is_scored.sum() < 2 or not torch.equal(tokens[is_scored], batch.targets[is_scored]):
            return None
        gradient = loss.compute_output_gradient(*loss.align_inputs(outputs, batch.targets))
        # A loss that shifts omits the last position. Without a shift, its gradient favours the input token.
        axis = loss.infer_semantics(outputs, batch.targets)[0].class_axis
        if gradient.ndim != 3 or not torch.equal(gradient.argmin(axis).cpu()[is_scored], tokens[is_scored]):
            return None
        return (
            "the labels are the inputs, so the model would learn to copy; shift them in the loss: "
            "`lambda logits, labels: cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])`"
        )


def find_invalid_row(
    samples: Samples, row_range: range, cause: str, find_error: Callable[[Batch], str | None]
) -> tuple[int | None, str]:
    """Bisect to the first row that fails by itself, and return its cause. The row is None if only the whole fails."""

    def find_range_error(rows: range) -> str | None:
        # A single row is repeated, because BatchNorm needs two.
        return find_error(samples.select_rows(rows if len(rows) > 1 else [*rows, *rows]))

    range_cause = cause
    while len(row_range) > 1:
        halves = row_range[: len(row_range) // 2], row_range[len(row_range) // 2 :]
        failing = next(((half, error) for half in halves if (error := find_range_error(half))), None)
        if failing is None:
            return None, range_cause
        row_range, cause = failing
    return row_range[0], cause


def find_non_finite_value(batch: Batch) -> str | None:
    """Describe the first NaN or infinite value in `batch`, if any."""
    for tensor in batch.tensors:
        if tensor.is_floating_point() and len(indices := (~tensor.isfinite()).nonzero()):
            name, index = "target" if tensor is batch.targets else "input", indices[0, 1:].tolist()
            value = "NaN" if tensor[*indices[0]].isnan() else "infinite"
            column = f" in column {index[0]}" if len(index) == 1 else f" at {index}" if index else ""
            return f"the {name} is {value}{column}; fill it or drop the row"
    return None
