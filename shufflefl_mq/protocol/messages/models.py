"""Models on the wire. Each chunk is signed separately, so that a forged chunk cannot corrupt a download."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from shufflefl_mq.protocol.keys import Identity, is_signed_by
from shufflefl_mq.protocol.messages import framing
from shufflefl_mq.protocol.messages.factors import decode_factors
from shufflefl_mq.protocol.messages.framing import (
    CHUNK_BYTES,
    MAX_FACTOR_BYTES,
    MAX_METADATA_BYTES,
    MessageRejectedError,
)
from shufflefl_mq.protocol.messages.quantisation import dequantise_weights, quantise_weights
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.run import Run

_WEIGHT_DTYPE = np.dtype("<f4")


class RoundKind(StrEnum):
    """What clients report on a model."""

    STATISTICS = "statistics"
    TRAINING = "training"
    CLOSING = "closing"  # Nothing. The shuffler must close the last training round, with or without reports.
    EVALUATION = "evaluation"


class ModelHeader(NamedTuple):
    """A model's position in its run."""

    version: int
    batch: int  # the last batch applied
    final: bool
    kind: RoundKind = RoundKind.TRAINING
    extra_round_count: int = 0  # The applied batches that did not train.

    @property
    def round_number(self) -> int:
        """Return the number of training rounds behind this model."""
        return self.batch - self.extra_round_count

    @property
    def has_last_weights(self) -> bool:
        """Test whether training is over, so that the weights are averaged and not quantised."""
        return self.final or self.kind is RoundKind.EVALUATION

    def create_successor(self, kind: RoundKind | None = None) -> ModelHeader:
        """Return the next version's header without a new batch. It is final unless it has a `kind`."""
        return self._replace(version=self.version + 1, final=kind is None, kind=kind or RoundKind.TRAINING)


class ModelScales(NamedTuple):
    """The scales that clients normalise their reports by."""

    clip_norm: float
    loss_scale: float
    """A typical loss of the first model. While it is 0, reports carry histograms of update norms and losses."""
    factors: bytes = b""
    """The encoded factors of the preconditioner, from wire version 3."""

    @property
    def is_valid(self) -> bool:
        """Test whether the scales keep the arithmetic finite. Privacy holds for any scales."""
        return 1e-9 <= self.clip_norm <= MAX_SCALE and (self.loss_scale == 0 or 1e-9 <= self.loss_scale <= MAX_SCALE)


MIN_SCALE, MAX_SCALE = 4.0**-14, 4.0**25
"""The range of a tuned scale."""
INITIAL_SCALES = ModelScales(clip_norm=MIN_SCALE, loss_scale=0.0)


@dataclass(frozen=True)
class GlobalModel:
    """A published model's shared weights and scales."""

    header: ModelHeader
    weights: NDArray[np.float32]
    scales: ModelScales = INITIAL_SCALES
    metadata: bytes = b""
    """A table's bin edges or encoding. It is signed, but a client must validate it."""


class ModelChunk(NamedTuple):
    """One verified chunk of a model."""

    header: ModelHeader
    chunk_index: int
    data: bytes
    scales: ModelScales
    total_bytes: int  # of all chunks' data
    metadata: bytes = b""


def count_model_bytes(run: Run) -> int:
    """Return the size of an unquantised model, which is the maximum."""
    return run.policy.dimensions * _WEIGHT_DTYPE.itemsize


def has_empty_last_chunk(run: Run) -> bool:
    """Test whether models end with an empty chunk, which makes the end of a large run's stream cheap to read."""
    return count_model_bytes(run) > CHUNK_BYTES


def count_model_chunks(run: Run, total_bytes: int) -> int:
    """Return the number of messages for a model of `total_bytes`."""
    return framing.count_chunks(total_bytes, CHUNK_BYTES) + has_empty_last_chunk(run)


def sign_model(model: GlobalModel, run: Run, identity: Identity, step_size: float | None = None) -> Iterator[bytes]:
    """Quantise, split and sign `model`. The same `model` and `step_size` always give the same bytes."""
    is_exact = model.header.has_last_weights or run.wire_version == 1
    weights = memoryview(quantise_weights(model.weights, None if is_exact else step_size))
    policy = run.policy.model_dump_json(exclude_unset=True)
    extras: tuple[object, ...] = (*map(float, model.scales[:2]), len(weights)) if run.wire_version > 1 else ()
    if run.wire_version > 2:
        extras += (model.header.kind.value, model.header.extra_round_count, model.metadata, model.scales.factors)
    for index in range(count_model_chunks(run, len(weights))):
        data = weights[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES]
        checksum = blake3(data).digest()  # Several times as fast as SHA-256.
        signed = framing.pack_fields("model", run.digest, *model.header[:3], index, checksum, policy, *extras)
        yield framing.encode_frame(run.wire_version, "model", signed, identity.sign(signed), data)


def verify_model_chunk(message: bytes, run: Run) -> ModelChunk:
    """Verify the analyzer's signature and the fields of `message`, or raise `MessageRejectedError`."""
    max_metadata_bytes = MAX_METADATA_BYTES if run.table or run.statistics_rounds else 0
    max_bytes = framing.get_max_message_bytes(count_model_bytes(run)) + max_metadata_bytes + MAX_FACTOR_BYTES
    signed, signature, data = framing.decode_frame(message, run.wire_version, "model", max_bytes, bytes, bytes, bytes)
    if not is_signed_by(run.get_public_key(Role.ANALYZER), signed, signature):
        raise MessageRejectedError("forged")
    # The policy is published for readers of the stream; a party trusts only the one in its invitation.
    types = str, bytes, int, int, bool, int, bytes, str, *((float, float, int) if run.wire_version > 1 else ())
    types += (str, int, bytes, bytes) if run.wire_version > 2 else ()
    kind, digest, version, batch, final, index, checksum, _policy, *extras = framing.unpack_fields(signed, *types)
    clip_norm, loss_scale, size = extras[:3] or (*INITIAL_SCALES[:2], count_model_bytes(run))
    round_kind, extra_round_count, metadata, factors = extras[3:] or (RoundKind.TRAINING, 0, b"", b"")
    scales = ModelScales(clip_norm, loss_scale, factors)
    if digest != run.digest:
        raise MessageRejectedError("wrong_policy")
    if kind != "model" or not 0 <= extra_round_count <= batch <= version <= run.max_version:
        raise MessageRejectedError("malformed")
    if round_kind not in _list_valid_kinds(run, version, final) or len(metadata) > max_metadata_bytes:
        raise MessageRejectedError("malformed")
    if not 0 <= index < count_model_chunks(run, size):
        raise MessageRejectedError("malformed")
    if not scales.is_valid or not 0 < size <= count_model_bytes(run):
        raise MessageRejectedError("malformed")
    try:
        if factors:
            decode_factors(run.layout, factors)
    except ValueError:
        raise MessageRejectedError("malformed") from None
    if blake3(data).digest() != checksum:
        raise MessageRejectedError("forged")
    if len(data) != max(0, min(CHUNK_BYTES, size - index * CHUNK_BYTES)):
        raise MessageRejectedError("wrong_length")
    header = ModelHeader(version, batch, final, RoundKind(round_kind), extra_round_count)
    return ModelChunk(header, index, data, scales, size, metadata)


def get_scheduled_kind(run: Run, version: int) -> RoundKind:
    """Return the kind of model `version`, until training ends."""
    return RoundKind.STATISTICS if version < run.statistics_rounds else RoundKind.TRAINING


def _list_valid_kinds(run: Run, version: int, final: bool) -> list[RoundKind]:
    if final:
        return [RoundKind.TRAINING]
    may_evaluate = run.evaluation and version > run.statistics_rounds
    return [get_scheduled_kind(run, version), *([RoundKind.CLOSING, RoundKind.EVALUATION] if may_evaluate else [])]


class ModelAssembler:
    """Collects the chunks of one model, in any order and with duplicates."""

    def __init__(self, chunk: ModelChunk, run: Run) -> None:
        """Allocate the buffer from any `chunk` of the model, which must still be added."""
        self.header, self._dimensions = chunk.header, run.policy.dimensions
        self._missing_indices = set(range(count_model_chunks(run, chunk.total_bytes)))
        self._buffer = np.empty(chunk.total_bytes, np.uint8)

    def add_chunk(self, chunk: ModelChunk) -> GlobalModel | None:
        """Return the model once it is complete. Raise `MessageRejectedError` if the signed chunks form no model."""
        if chunk.total_bytes != len(self._buffer):
            raise MessageRejectedError("wrong_length")
        start = chunk.chunk_index * CHUNK_BYTES
        self._buffer[start : start + len(chunk.data)] = np.frombuffer(chunk.data, np.uint8)
        self._missing_indices.discard(chunk.chunk_index)
        if self._missing_indices:
            return None
        weights = dequantise_weights(self._buffer, self._dimensions)
        return GlobalModel(self.header, weights, chunk.scales, chunk.metadata)
