"""Exporting a model from a party's state directory."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from safetensors import SafetensorError

# The global model is exported without torch.
lazy import torch
lazy from safetensors.torch import save as serialise_tensors

from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.analyzer.optimiser import get_published_weights
from shufflefl_mq.parties.analyzer.store import AnalyzerStore
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.protocol.layout import Weights
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.table_metadata import apply_metadata
from shufflefl_mq.storage import model_files
from shufflefl_mq.storage.model_files import Arrays, ModelMetadata
from shufflefl_mq.storage.store import read_role
from shufflefl_mq.storage.text_files import write_secret
lazy from shufflefl_mq.inference.onnx_graph import build_onnx_model
lazy from shufflefl_mq.training.model import decode_personal_tensors


class ExportResult(NamedTuple):
    """The kind of model written, and the version of the global model that it is or derives from."""

    kind: str
    version: int
    final: bool


def export_model(
    state_directory: Path, output_path: Path, client: int | None = None, person: str | None = None
) -> ExportResult:
    """Write the global model from an analyzer's directory, or a site or personal model from a client's."""
    if read_role(state_directory) is not Role.CLIENT:
        with AnalyzerStore(state_directory, lock=False) as store:
            # Read first, so that an earlier model is never labelled final if the run ends meanwhile.
            result = ExportResult(final=store.is_finished, version=store.version, kind="global")
            weights, base = load_global_weights(store), _read_base(state_directory / model_files.INITIAL_MODEL_FILE)
            model_files.write_weights(output_path, store.get_run(), weights, base, store.metadata)
        return result
    with Ledger(state_directory, lock=False) as ledger:
        is_site = ledger.person_column is not None and client is None and person is None
        is_final, key_index = ledger.is_finished, client or 0 if person is None else ledger.get_key_index(person)
        state = ledger.get_site_state() if is_site else ledger.get_personal_state(key_index)
        version, run = ledger.get_accounts([key_index])[0].version, ledger.get_run()
        table = apply_metadata(run.table, ledger.metadata)
    metadata = ModelMetadata(kind="site" if is_site else "personal", table=table, frozen=run.frozen)
    write_personalised_model(output_path, state, metadata, _read_base(state_directory / model_files.CLIENT_BASE_FILE))
    return ExportResult(metadata.kind, version, is_final)


def export_onnx_model(
    state_directory: Path, output_path: Path, client: int | None = None, person: str | None = None
) -> ExportResult:
    """Write the model that `export_model` selects as ONNX, with its table's encoding."""
    with TemporaryDirectory() as directory:
        result = export_model(state_directory, path := Path(directory, "model.safetensors"), client, person)
        content = build_onnx_model(model_files.read_model_metadata(path).table, model_files.read_arrays(path))
    (Path.write_bytes if result.kind == "global" else write_secret)(output_path, content)
    return result


def load_global_weights(store: AnalyzerStore) -> Weights:
    """Return the weights of the newest model, as published."""
    if (header := store.get_header()) is None:
        raise UserError(f"the analyzer in {store.directory} has no model yet")
    try:
        state = store.load_checkpoint(header)
    except UserError:
        if store.get_header() == header:
            raise
        return load_global_weights(store)  # The running analyzer has just replaced the checkpoint.
    return get_published_weights(store.get_run().optimiser, state, final=header.has_last_weights)


def write_personalised_model(path: Path, state: bytes, metadata: ModelMetadata, base: Arrays) -> None:
    """Write a personal or site model, readable only by its owner. `base` has the tensors that `state` lacks."""
    tensors = {name: torch.tensor(array) for name, array in base.items()} | decode_personal_tensors(state)
    write_secret(path, serialise_tensors(tensors, metadata.to_header()))


def _read_base(path: Path) -> Arrays:
    try:
        return model_files.read_arrays(path) if path.exists() else {}
    except SafetensorError as error:
        raise UserError(f"cannot read the model's frozen weights from {path}: {error}") from None
