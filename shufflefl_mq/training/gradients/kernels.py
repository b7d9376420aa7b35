"""Implementations of torch's layers that vmap can run, or runs faster, with the same results."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# None of these depends on where its input lies in memory.
_BUILTIN_LAYERS = {
    *(nn.Sequential, nn.Identity, nn.Flatten, nn.Linear, nn.Conv2d, nn.BatchNorm2d, nn.Dropout, nn.Dropout2d),
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
    *(nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid),
}
_ATTENTION_OPTIONS = {"need_weights": False, "use_separate_proj_weight": False, "static_k": None, "static_v": None}
_UINT16_RANGE = 1 << 16
_AS_STRIDED_FUNCTIONS = (torch.as_strided, torch.as_strided_, Tensor.as_strided, Tensor.as_strided_)

type _RnnState = tuple[Tensor, ...]
type _RnnCell = Callable[[Tensor, Tensor, _RnnState], _RnnState]
"""Maps the input's gate terms, the hidden state's gate terms and the state to the next state."""


def is_builtin_cnn(module: nn.Module) -> bool:
    """Return whether `module` convolves, and every layer is an unmodified one of `_BUILTIN_LAYERS`."""
    return nn.Conv2d in map(type, module.modules()) and all(
        type(layer) in _BUILTIN_LAYERS
        and not (layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))
        for layer in module.modules()
    )


def to_channels_last(tensor: Tensor) -> Tensor:
    """Interleave all clients' channels, which vmap convolves as one image. That is faster on a CPU."""
    if tensor.ndim != 5 or not tensor.is_cpu:
        return tensor
    return tensor.permute(1, 3, 4, 0, 2).contiguous().permute(3, 0, 4, 1, 2)


class BranchDivergenceError(Exception):
    """The clients of a group take different branches. Those with equal `predicates` can share a pass."""

    def __init__(self, predicates: list[bool]) -> None:
        super().__init__("the clients of a group take different branches")
        self.predicates = predicates


class VmapKernelMode(TorchFunctionMode):
    """Inside this context, the calling thread uses this module's implementations."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if func is functional.linear and not kwargs and args[0].ndim == args[1].ndim == 2:
            return _apply_linear(*args)
        if func is functional.multi_head_attention_forward:
            return _apply_attention(*args, **kwargs or {})
        if func in _AS_STRIDED_FUNCTIONS:
            raise RuntimeError("`as_strided` could reach another client's values in a group")
        if func is functional.dropout and args[0].is_cpu:
            return _apply_dropout(*args, **kwargs or {})
        if func is functional.embedding:
            return _apply_embedding(*args, **kwargs or {})
        if func in (Tensor.all, Tensor.any, torch.all, torch.any) and len(args) == 1 and not kwargs:
            return _get_uniform_predicate(func(*args))
        # A packed sequence has its weights one argument later.
        if func in _RNN_CELLS and not kwargs and isinstance(args[3], bool):
            return _run_rnn(_RNN_CELLS[func], *args)
        return func(*args, **kwargs or {})


def _get_uniform_predicate(predicate: Tensor) -> Tensor:
    """Return one value for the whole group, which an `if` can read. Hugging Face models use `if mask.all()`."""
    predicates = torch.func.debug_unwrap(predicate).flatten()
    if (predicates != predicates[0]).any():
        raise BranchDivergenceError(predicates.bool().tolist())
    return predicates[0]


def _apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `(W x')'`, the gradient comes out in the weight's own memory order, which is three times as fast."""
    outputs = (weight @ inputs.T).T.contiguous()
    return outputs if bias is None else outputs + bias


def _apply_dropout(inputs: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """A CPU's generator is slow, so each of its words serves four values. `p` is rounded to a multiple of 2^-16."""
    if inplace or not training or not 0 < (dropped := round(p * _UINT16_RANGE)) < _UINT16_RANGE:
        return functional.dropout(inputs, p, training, inplace)
    words = torch.randint(-(2**63), 2**63 - 1, (math.ceil(inputs.numel() / 4),))
    draws = words.view(torch.int16)[: inputs.numel()].view(inputs.shape)
    # In floats, since a comparison and its conversion take three times as long.
    is_kept = draws.float().sub_(dropped - _UINT16_RANGE // 2 - 1).clamp_min_(0).clamp_max_(1)
    return inputs * is_kept.mul_(_UINT16_RANGE / (_UINT16_RANGE - dropped)).to(inputs.dtype)


def _apply_attention(*args: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    """Run the self-attention of `nn.MultiheadAttention` with its rows first, which avoids most of torch's copies."""
    inputs, key, value, _, head_count, weight, bias, key_bias, _, adds_zero, dropout, output_weight, output_bias = args
    masks = mask, padding = options["attn_mask"], options["key_padding_mask"]
    is_plain = inputs is key is value and inputs.ndim == 3 and key_bias is None and not adds_zero
    has_plain_masks = all(tensor is None or (tensor.ndim == 2 and tensor.is_floating_point()) for tensor in masks)
    if not (is_plain and has_plain_masks) or any(options[name] is not off for name, off in _ATTENTION_OPTIONS.items()):
        return functional.multi_head_attention_forward(*args, **options)
    if padding is not None:
        mask = padding[:, None, None] + (0 if mask is None else mask)
    projections = torch.unflatten(functional.linear(inputs.transpose(0, 1), weight, bias), 2, (3, head_count, -1))
    queries, keys, values = (tensor.transpose(1, 2) for tensor in projections.unbind(2))
    outputs = functional.scaled_dot_product_attention(queries, keys, values, mask, dropout * options["training"])
    return functional.linear(outputs.transpose(1, 2).flatten(2), output_weight, output_bias).transpose(0, 1), None


def _apply_embedding(tokens: Tensor, table: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
    """Check bounds and apply `padding_idx` per client, since vmap concatenates the clients' tables into one."""
    checked = torch.arange(len(table), device=table.device).gather(0, tokens.flatten().long()).view(tokens.shape)
    rows = functional.embedding(checked.to(tokens.dtype), table, **options)
    if padding_idx is None:
        return rows
    return rows.where((tokens != padding_idx % len(table))[..., None], rows.detach())


def _run_rnn(
    cell: _RnnCell,
    inputs: Tensor,
    initial_state: Tensor | _RnnState,
    weights: Sequence[Tensor],
    has_biases: bool,
    layer_count: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> _RnnState:
    """Run `torch.lstm` and its variants step by step. vmap has no rule for their fused kernels."""
    initial_state = (initial_state,) if isinstance(initial_state, Tensor) else initial_state
    directions = 1 + bidirectional
    stride, final_states = len(weights) // (layer_count * directions), []
    inputs = inputs.transpose(0, 1) if batch_first else inputs
    for layer in range(layer_count):
        inputs, outputs = functional.dropout(inputs, dropout, training) if layer else inputs, []
        for direction, order in enumerate((1, -1)[:directions]):
            index = layer * directions + direction
            input_weight, state_weight, *rest = weights[index * stride : (index + 1) * stride]
            input_bias, state_bias, *projection = rest if has_biases else (None, None, *rest)
            state, steps = tuple(tensor[index] for tensor in initial_state), []
            if input_bias is not None and state_bias is not None and cell is not _step_gru:  # A GRU scales the second.
                input_bias, state_bias = input_bias + state_bias, None
            for gates in functional.linear(inputs, input_weight, input_bias).unbind()[::order]:
                state = cell(gates, functional.linear(state[0], state_weight, state_bias), state)
                if projection and projection[0] is not None:
                    state = functional.linear(state[0], projection[0]), *state[1:]
                steps.append(state[0])
            outputs.append(torch.stack(steps[::order]))
            final_states.append(state)
        inputs = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return inputs.transpose(0, 1) if batch_first else inputs, *map(torch.stack, zip(*final_states, strict=True))


def _step_lstm(input_gates: Tensor, hidden_gates: Tensor, state: _RnnState) -> _RnnState:
    input_gate, forget_gate, candidate, output_gate = (input_gates + hidden_gates).chunk(4, 1)
    cell_state = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.contiguous().tanh()
    return output_gate.sigmoid() * cell_state.tanh(), cell_state


def _step_gru(input_gates: Tensor, hidden_gates: Tensor, state: _RnnState) -> _RnnState:
    (input_reset, input_update, input_new), (reset, update, new) = input_gates.chunk(3, 1), hidden_gates.chunk(3, 1)
    candidate = (input_new + (input_reset + reset).sigmoid() * new).tanh()
    return (candidate + (input_update + update).sigmoid() * (state[0] - candidate),)


_RNN_CELLS: dict[Any, _RnnCell] = {
    torch.lstm: _step_lstm,
    torch.gru: _step_gru,
    torch.rnn_tanh: lambda input_gates, hidden_gates, _: ((input_gates + hidden_gates).tanh(),),
    torch.rnn_relu: lambda input_gates, hidden_gates, _: ((input_gates + hidden_gates).relu(),),
}
