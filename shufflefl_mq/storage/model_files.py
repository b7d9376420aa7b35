"""The model file format: safetensors, keyed by `state_dict` name, with JSON metadata."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import Field
from safetensors import SafetensorError, deserialize, safe_open

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.layout import Layout, Weights, flatten_weights, unflatten_weights
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.protocol.table_metadata import apply_metadata
from shufflefl_mq.protocol.table_schema import Table
from shufflefl_mq.schema import Schema
from shufflefl_mq.storage.text_files import write_secret

# The analyzer's and a client's file with the tensors that are never sent. `export` needs them, and runs no task code.
INITIAL_MODEL_FILE = "first-model.safetensors"
CLIENT_BASE_FILE = "base.safetensors"

_FORMAT = {"format": "pt", "shufflefl_model": "1"}
_METADATA_KEY = "shufflefl_notes"

type Arrays = Mapping[str, NDArray[Any]]


class ModelMetadata(Schema):
    """A model file's metadata. A file without any counts as a global model."""

    kind: Literal["global", "site", "personal"] = "global"
    table: Table | None = None
    training: TrainingSettings | None = None
    frozen: Annotated[tuple[float, ...], Field(min_length=16, max_length=16)] | None = None
    """The sketch of the frozen weights that the model was trained on. Without it they are not checked."""

    def to_header(self) -> dict[str, str]:
        """Encode as a safetensors header."""
        return _FORMAT | {_METADATA_KEY: self.model_dump_json(exclude_none=True)}


def read_model_metadata(path: Path) -> ModelMetadata:
    """Read and validate the metadata of the model file at `path`."""
    try:
        with safe_open(path, "np") as file:
            values = dict(json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}")))
    except (OSError, SafetensorError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"cannot read a model from {path}: {error}") from None
    return ModelMetadata.parse(values, str(path))


def read_weights(
    path: Path, layout: Layout, convert: Callable[[Arrays, ModelMetadata], Arrays] = lambda tensors, _: tensors
) -> Weights:
    """Read a global model and apply `convert`. Any other kind would publish its owner's data outside any budget."""
    try:
        if (kind := (metadata := read_model_metadata(path)).kind) != "global":
            raise UserError(f"it is a {kind} model, which is not private; use the global one that the analyzer exports")
        return flatten_weights(layout, convert(read_arrays(path), metadata))
    except (OSError, SafetensorError, TypeError, UserError) as error:
        raise UserError(f"cannot start from {path}: {error}") from None


def read_arrays(path: Path) -> Arrays:
    """Read every tensor in `path`. numpy has no bfloat16, so that type is widened to float32."""
    with safe_open(path, "np") as file:
        names = file.keys()
        arrays = {name: file.get_tensor(name) for name in names if file.get_slice(name).get_dtype() != "BF16"}
    if len(arrays) == len(names):
        return arrays
    for name, tensor in deserialize(path.read_bytes()):  # type: ignore[no-untyped-call]
        if name not in arrays:  # A bfloat16 is the upper half of a float32.
            bits = np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16
            arrays[name] = bits.view(np.float32).reshape(tensor["shape"])
    return arrays


def write_weights(path: Path, run: Run, weights: Weights, base: Arrays | None = None, metadata: bytes = b"") -> None:
    """Write a global model, with the tensors of `base` that are not among the shared `weights`."""
    table = apply_metadata(run.table, metadata)
    header = ModelMetadata(table=table, training=run.training, frozen=run.frozen).to_header()
    path.write_bytes(safetensors.numpy.save({**(base or {}), **unflatten_weights(run.layout, weights)}, header))


def write_client_base(directory: Path, base: Arrays) -> None:
    """Store `base` in a client's `directory`, replacing an earlier run's."""
    if base:
        write_secret(directory / CLIENT_BASE_FILE, safetensors.numpy.save(dict(base), _FORMAT))
    else:
        (directory / CLIENT_BASE_FILE).unlink(missing_ok=True)
