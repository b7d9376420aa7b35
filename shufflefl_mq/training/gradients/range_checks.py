"""Range checks on the host. On CUDA, a value out of range is a device-side assert that ends the process."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_INDEX_DTYPES = (torch.int32, torch.int64)
# Their arguments begin with a tensor, `dim` and `index`.
_INDEXING_NAMES = {"index_select", "gather", "scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy"}


class RangeCheckMode(TorchFunctionMode):
    """While this is entered, a lookup or a loss raises before its kernel gets a value out of range."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        for tensor, minimum, maximum in _list_ranges(func, args, kwargs or {}) if args else ():
            values = torch.func.debug_unwrap(tensor).detach()  # Under vmap, the whole group's.
            for value in torch.stack(values.aminmax()).tolist() if values.numel() else ():
                if not minimum <= value <= maximum:
                    error, noun = (ValueError, "probability") if isinstance(value, float) else (IndexError, "index")
                    raise error(f"{noun} {value} is out of range: it must be from {minimum} to {maximum}")
        return func(*args, **kwargs or {})


def select_check_mode(device: str) -> type[RangeCheckMode | nullcontext[None]]:
    """Return the context for user code on `device`. A CPU's kernels raise by themselves, and "meta" has no values."""
    return nullcontext if torch.device(device).type in ("cpu", "meta") else RangeCheckMode


def _list_ranges(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Yield each argument that the kernel asserts on, with its minimum and maximum."""
    if func in (functional.embedding, functional.embedding_bag):
        if args[0].dtype in _INDEX_DTYPES:  # Otherwise torch raises, and `ForwardPass` tries another dtype.
            yield args[0], 0, len(args[1]) - 1
    elif func is functional.one_hot:
        class_count = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
        yield args[0], 0, class_count - 1 if class_count > 0 else 2**63
    elif func is functional.binary_cross_entropy:
        yield from ((probabilities, 0, 1) for probabilities in args[:2])
    elif func in (functional.cross_entropy, functional.nll_loss) and not args[1].is_floating_point():
        outputs, targets = args[:2]
        yield targets.where(targets != kwargs["ignore_index"], 0), 0, outputs.size(min(outputs.ndim - 1, 1)) - 1
    elif getattr(func, "__name__", "").rstrip("_") in _INDEXING_NAMES:
        named = dict(zip(("dim", "index"), args[1:], strict=False)) | kwargs
        yield named["index"], 0, args[0].size(named["dim"]) - 1
    elif func in (Tensor.__getitem__, Tensor.__setitem__):
        for index, size in zip(args[1] if type(args[1]) is tuple else args[1:2], args[0].shape, strict=False):
            if getattr(index, "dtype", None) in _INDEX_DTYPES:
                yield index, -size, size - 1
            elif type(index) not in (int, slice):
                return  # After None, an ellipsis or a mask, indices no longer line up with dimensions.
