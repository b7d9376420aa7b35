"""Builds a task's model, and moves weights in and out of it."""

import secrets
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol import layout
from shufflefl_mq.protocol.layout import Layout, TensorSpec, Weights
from shufflefl_mq.training.state import decode_client_state
from shufflefl_mq.training.task import Task

# Torch has one generator for all threads, so concurrent builds would interleave their random numbers.
_SEED_LOCK = threading.RLock()
_SHARES_OBJECTS: WeakKeyDictionary[Task, bool] = WeakKeyDictionary()


@contextmanager
def seed_torch(seed: int, device: str = "cpu") -> Iterator[None]:
    """Seed torch's generators inside the context, and restore the user's state afterwards."""
    devices = [torch.device(device)] if torch.device(device).type == "cuda" else []
    with _SEED_LOCK, torch.random.fork_rng(devices=devices):
        torch.default_generator.manual_seed(int(seed) % 2**64)
        if devices:
            with torch.cuda.device(devices[0]):
                torch.cuda.manual_seed(seed)
        yield


def seed_from_entropy(device: str = "cpu") -> AbstractContextManager[None]:
    """Seed torch with a secret. After a task's `manual_seed`, random numbers would reveal earlier clients."""
    return seed_torch(secrets.randbits(63), device)


def build_model(task: Task, device: str = "cpu", *, seed: int = 0) -> nn.Module:
    """Build a new model. The default `seed` gives every party the same frozen values, which are never sent."""
    with seed_torch(seed):
        model = task.model()
        if not isinstance(model, nn.Module):
            raise UserError(f"Task: model must return a torch.nn.Module, not a {type(model).__name__}")
        if task not in _SHARES_OBJECTS:
            _SHARES_OBJECTS[task] = bool(_collect_object_ids(model) & _collect_object_ids(task.model()))
    # `lambda: net` returns the user's object. Others are not copied, as a closure would still reference the original.
    if _SHARES_OBJECTS[task]:
        attributes = (value for layer in model.modules() for value in vars(layer).values())
        derived = {id(value): value.detach().clone() for value in attributes if isinstance(value, Tensor)}
        model = deepcopy(model, derived)
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"cannot use device {device!r}: {str(error).splitlines()[0]}") from None
    return model.to(device)


def _collect_object_ids(model: nn.Module) -> set[int]:
    tensors = (tensor for tensor in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(tensor))
    storage = {tensor.data_ptr() for tensor in tensors if tensor.layout == torch.strided and tensor.numel()}
    return set(map(id, model.modules())) | storage


def split_trainable_parameters(task: Task, model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the shared and the personal parameters. A tied parameter appears once, under its first name."""
    named = [(name, p) for name, p in model.named_parameters(remove_duplicate=False) if p.requires_grad]
    lazy_names = [name for name, p in named if isinstance(p, nn.UninitializedParameter)]
    errors = [f"{name} has no shape yet; run the model once inside its factory" for name in lazy_names]
    errors += [f"{name} is complex; store it as real pairs" for name, p in named if p.is_complex()]
    personal_ids: set[int] = set()
    for layer in task.personal:
        matches = {id(parameter) for name, parameter in named if _is_in_layer(name, layer)}
        if not matches and not any(_is_in_layer(name, layer) for name in _find_running_norms(model)):
            names = ", ".join(name for name, _ in named[-12:])
            errors.append(f"personal layer {layer!r} has no trainable parameter; the last are {names}")
        personal_ids |= matches
    unique = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    shared: dict[str, Tensor] = {name: p for name, p in unique.items() if id(p) not in personal_ids}
    if not shared:
        errors.append("the model has nothing to share: every parameter is frozen or personal")
    if errors:
        raise UserError("\n".join(f"Task: {error}" for error in errors))
    return shared, {name: parameter for name, parameter in unique.items() if id(parameter) in personal_ids}


def freeze_running_statistics(task: Task, model: nn.Module) -> None:
    """Put each norm layer with running statistics in eval mode, unless `task.personal` names it.

    Buffers are never sent, so the global model can only use the statistics that it was built with.
    """
    norms = _find_running_norms(model)
    personal = {norm for name, norm in norms.items() if any(_is_in_layer(name, layer) for layer in task.personal)}
    for norm in set(norms.values()) - personal:
        norm.training = False


def _find_running_norms(model: nn.Module) -> dict[str, nn.Module]:
    layers = model.named_modules(remove_duplicate=False)
    return {name: layer for name, layer in layers if isinstance(layer, _NormBase) and layer.running_mean is not None}


def _is_in_layer(name: str, layer: str) -> bool:
    return f"{name}.".startswith(f"{layer}.")


def describe_tensors(tensors: Mapping[str, Tensor]) -> Layout:
    """Return the name and shape of each tensor."""
    return tuple(TensorSpec(name=name, shape=tuple(tensor.shape)) for name, tensor in tensors.items())


def get_task_layout(task: Task) -> Layout:
    """Return the names and shapes of the shared parameters."""
    return describe_tensors(split_trainable_parameters(task, build_model(task))[0])


def create_initial_weights(task: Task, seed: int = 0) -> Weights:
    """Return the shared weights of a new model."""
    shared, _ = split_trainable_parameters(task, build_model(task, seed=seed))
    arrays = {name: parameter.detach().float().numpy() for name, parameter in shared.items()}
    return layout.flatten_weights(describe_tensors(shared), arrays)


def build_global_model(task: Task, weights: Weights) -> nn.Module:
    """Build the model with the shared `weights`, in eval mode. Other tensors keep their initial values."""
    model = build_model(task).eval()
    load_weights(task, model, weights)
    return model


def build_personal_model(task: Task, state: bytes) -> nn.Module:
    """Build a client's personalised model from its `state`, in eval mode."""
    model = build_model(task).eval()
    load_tensors(model, decode_personal_tensors(state))
    return model


def decode_personal_tensors(state: bytes) -> dict[str, Tensor]:
    """Return a client's trainable parameters and buffers, by `state_dict` name."""
    if not state:
        raise UserError("this client has no personal model yet: it has not trained")
    return decode_client_state(state).tensors


def load_weights(task: Task, model: nn.Module, weights: Weights) -> None:
    """Copy the flat shared `weights` into `model`."""
    arrays = layout.unflatten_weights(describe_tensors(split_trainable_parameters(task, model)[0]), weights)
    load_tensors(model, {name: torch.tensor(tensor) for name, tensor in arrays.items()})


def load_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Copy `tensors` into `model` in place, which preserves tied weights and dtypes."""
    state_dict = model.state_dict()
    validate_tensors(state_dict, tensors)
    for name, tensor in tensors.items():
        state_dict[name].copy_(tensor)


def validate_tensors(expected: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    """Raise `UserError` unless each of `saved` has a name and shape in `expected`."""
    for name, tensor in saved.items():
        if name not in expected or expected[name].shape != tensor.shape:
            raise UserError(f"the saved tensor {name} {list(tensor.shape)} does not fit this task's model")
