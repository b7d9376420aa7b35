"""A client's stored state, as safetensors bytes: its personalised model and its last update."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from shufflefl_mq.errors import UserError

# No tensor of a module has an empty path component, so these cannot clash with one.
_LAST_UPDATE_KEY, _FORMAT_KEY = ".last_update", ".format"
# The version is a tensor because the library reads metadata only from files. Format 1 lacks only that tensor.
_FORMAT_VERSION = torch.tensor(2, dtype=torch.uint8)


class ClientState(NamedTuple):
    """One client's saved state, decoded."""

    tensors: dict[str, Tensor]
    """Trainable parameters and persistent buffers, by `state_dict` name."""
    last_update: Tensor | None


def decode_client_state(state: bytes | None) -> ClientState:
    """Decode `state`, which is empty for a client that has never trained."""
    if not state:
        return ClientState({}, None)
    try:
        tensors = safetensors.torch.load(state)
    except SafetensorError as error:
        raise UserError(f"the client's saved model is damaged: {error}") from None
    if tensors.pop(_FORMAT_KEY, _FORMAT_VERSION).tolist() != _FORMAT_VERSION.tolist():
        raise UserError("the client's saved model is in another format; use the version that wrote it")
    last_update = tensors.pop(_LAST_UPDATE_KEY, None)
    return ClientState(tensors, last_update)


def encode_client_states(
    tensors: Mapping[str, Tensor], last_updates: Tensor | None, indices: Sequence[int]
) -> list[bytes]:
    """Encode a state for each client, the first dimension of `tensors`. Clients outside `indices` get `b""`."""
    stacked = {**tensors} if last_updates is None else {**tensors, _LAST_UPDATE_KEY: last_updates}
    columns = {name: tensor.cpu().contiguous() for name, tensor in stacked.items()}
    states = [b""] * len(next(iter(columns.values())))
    for index in indices:
        client_tensors = {name: column[index] for name, column in columns.items()}
        states[index] = safetensors.torch.save(client_tensors | {_FORMAT_KEY: _FORMAT_VERSION})
    return states
