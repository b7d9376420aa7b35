"""Calls a model as its author would: a tuple as arguments, a dict as keywords, and `.logits` as the output."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shufflefl_mq.errors import UserError
from shufflefl_mq.training.data.batch import TreeSpec, unflatten_inputs
from shufflefl_mq.training.gradients.range_checks import select_check_mode

type Tensors = dict[str, Tensor]
type _Dtypes = tuple[torch.dtype, ...]
_DTYPE_ERROR_PATTERN = re.compile(r"type|tensors used as indices|\b(Byte|Char|Short|Int|Long|Bool|UInt16)(Tensor)?\b")
_NARROW_INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.uint16)


class ForwardPass:
    """A model's forward pass. `classes_second` moves the class axis to where torch's class losses require it.

    With `isolates_clients`, no real batch determines the input dtypes of another: an unbatched pass infers them each
    time, and a group reuses those of the first group of its shape, which is a probe on dummy data.
    """

    def __init__(self, module: nn.Module, device: str, *, classes_second: bool, isolates_clients: bool = False) -> None:
        self._isolates_clients = isolates_clients
        self._check_mode = select_check_mode(device)
        self._module, self._device, self._classes_second = module, device, classes_second
        self._float_dtype = next(parameter.dtype for parameter in module.parameters() if parameter.is_floating_point())
        *_, last = (layer for layer in module.modules() if list(layer.parameters(recurse=False)))
        self._ends_in_linear = isinstance(last, nn.Linear)
        self._accepted_dtypes: dict[Hashable, _Dtypes] = {}

    def __call__(
        self, tree_spec: TreeSpec, batch: Sequence[Tensor], tensors: Tensors | None = None, *, is_copy: bool = False
    ) -> Tensor:
        """Return the outputs, with `tensors` replacing the module's. The model may edit the batch only if `is_copy`."""
        *inputs, targets = batch
        stored = tuple(tensor.dtype for tensor in inputs)
        key: Hashable = stored
        if self._isolates_clients:
            key = (tree_spec, stored, tuple(tensor.shape for tensor in inputs)) if is_copy else None
        must_copy = not is_copy or key not in self._accepted_dtypes

        def call_model(types: _Dtypes) -> Any:
            copies = (item.to(self._device, dtype, copy=must_copy) for item, dtype in zip(inputs, types, strict=True))
            arguments = unflatten_inputs(tree_spec, copies)
            with self._check_mode():
                return self._call_module(arguments, tensors)

        outputs = _extract_logits(self._call_with_accepted_dtypes(key, stored, call_model))
        return outputs.transpose(1, 2) if self._has_classes_last(outputs, targets) else outputs

    def _call_module(self, inputs: Any, tensors: Tensors | None) -> Any:
        arguments = () if isinstance(inputs, dict) else inputs if type(inputs) is tuple else (inputs,)
        keywords = inputs if isinstance(inputs, dict) else {}
        if tensors is None:
            return self._module(*arguments, **keywords)
        return torch.func.functional_call(self._module, tensors, arguments, keywords)

    def _call_with_accepted_dtypes(self, key: Hashable, stored: _Dtypes, call_model: Callable[[_Dtypes], Any]) -> Any:
        """Try each candidate dtype, since integers may be pixels, counts or tokens."""
        if key in self._accepted_dtypes:
            return call_model(self._accepted_dtypes[key])
        float_dtype = self._float_dtype
        as_stored = tuple(float_dtype if dtype.is_floating_point else dtype for dtype in stored)
        choices = [as_stored]
        for wide in float_dtype, torch.int64:
            choices.append(tuple(wide if dtype in _NARROW_INTEGER_DTYPES else dtype for dtype in as_stored))
        errors = []
        for types in dict.fromkeys((*choices, (float_dtype,) * len(stored))):
            try:
                outputs = call_model(types)
            except (RuntimeError, TypeError, IndexError) as error:
                # Any other error may come from one client's values, which must not determine other clients' dtypes.
                if not _DTYPE_ERROR_PATTERN.search(str(error)):
                    raise
                errors.append(error)
            else:
                if key is not None:
                    self._accepted_dtypes[key] = types
                return outputs
        raise errors[0]

    def _has_classes_last(self, outputs: Tensor, targets: Tensor) -> bool:
        if not self._classes_second or outputs.ndim != 3 or outputs.shape[:2] != targets.shape:
            return False
        # With as many classes as positions, they are last if they are as a final `Linear` left them.
        return outputs.shape[1] != outputs.shape[2] or (self._ends_in_linear and outputs.stride(2) == 1)


def _extract_logits(outputs: Any) -> Tensor:
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else getattr(outputs, "logits", outputs)
    if not isinstance(logits, Tensor):
        type_name = type(outputs).__name__
        raise UserError(f"the model must return one tensor, or an object with `.logits`, not a {type_name}")
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
