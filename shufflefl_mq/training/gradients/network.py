"""A task's model as a function of a flat row of parameters, for one client or for a group."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from shufflefl_mq.protocol import layout
from shufflefl_mq.training import model
from shufflefl_mq.training.data.batch import Batch, stack_batches
from shufflefl_mq.training.gradients.forward import ForwardPass, Tensors
from shufflefl_mq.training.gradients.kernels import VmapKernelMode, is_builtin_cnn, to_channels_last
from shufflefl_mq.training.gradients.loss import Lanes, Loss
from shufflefl_mq.training.gradients.saved_attributes import SavedAttributes
from shufflefl_mq.training.out_of_memory import suppress_user_errors
from shufflefl_mq.training.task import Task

type _GradientsAndLosses = tuple[list[Tensor], Tensor]

# vmap warns about any operation that it must loop over.
warnings.filterwarnings("ignore", "There is a performance drop because we have not yet implemented")
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


class DryRunResult(NamedTuple):
    """The result of a forward pass of the initial model. `working_bytes` includes the saved activations."""

    outputs: Tensor
    working_bytes: int
    changed_buffers: list[str]


class Network:
    """A model and its loss. Flat weights are always float32, so that half precision loses no small step.

    Layers stay in the mode that the factory left them in: a frozen backbone in eval mode stays there. The exception
    is a norm layer with running statistics, which updates them only if it is personal.
    """

    def __init__(self, task: Task, device: str = "cpu", *, isolates_clients: bool = False) -> None:
        self.device = device
        self.module = model.build_model(task, device)
        for layer in self.module.modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                layer.sparse = False  # An update is dense in any case.
            elif isinstance(layer, nn.RNNBase):  # On CUDA it reads data pointers, which vmap's tensors lack.
                vars(layer)["flatten_parameters"] = lambda: None
        model.freeze_running_statistics(task, self.module)
        self.loss = Loss(task.loss, device)
        self._forward = ForwardPass(
            self.module, device, classes_second=self.loss.is_class_loss, isolates_clients=isolates_clients
        )
        shared, self.personal_parameters = model.split_trainable_parameters(task, self.module)
        self.layout = model.describe_tensors(shared)
        self.shared_parameter_count = layout.count_parameters(self.layout)
        self.parameters = shared | self.personal_parameters
        self.buffers: Tensors = dict(self.module.named_buffers())
        self.saved_buffers = self.buffers.keys() & self.module.state_dict().keys()
        norms = {name: layer for name, layer in self.module.named_modules() if isinstance(layer, _NormBase)}
        fixed_layers = {name for name, layer in norms.items() if not layer.training}
        self.fixed_buffers = {name for name in self.buffers if name.rpartition(".")[0] in fixed_layers}
        """Running statistics that training never updates."""
        self._batch_norms = [layer for layer in norms.values() if isinstance(layer, _BatchNorm)]
        self.non_finite_buffers = {name for name, buffer in self.buffers.items() if not buffer.isfinite().all()}
        """Buffers that hold infinities by design."""
        self.parameter_sizes = [parameter.numel() for parameter in self.parameters.values()]
        self.client_bytes = 4 * sum(self.parameter_sizes) + sum(buffer.nbytes for buffer in self.buffers.values())
        replaced = (self.parameters | self.buffers).values()
        self._saved_attributes = SavedAttributes(self.module, replaced, partial(model.build_model, task, device))
        self._uses_channels_last = is_builtin_cnn(self.module)
        self._training_layers = [layer for layer in self.module.modules() if layer.training]
        self._recurrent_layers = [layer for layer in self.module.modules() if isinstance(layer, nn.RNNBase)]

    def unflatten_parameters(self, weights: Tensor) -> Tensors:
        """Return each parameter in its shape and dtype, with the client as first dimension."""
        pairs = zip(self.parameters.items(), weights.split_with_sizes(self.parameter_sizes, 1), strict=True)
        return {name: flat.view(len(weights), *tensor.shape).to(tensor.dtype) for (name, tensor), flat in pairs}

    def create_initial_state(self, client_count: int) -> tuple[Tensor, Tensors]:
        """Return the initial flat weights and buffers, repeated for `client_count` clients."""
        row = torch.cat([parameter.detach().flatten().float() for parameter in self.parameters.values()])
        buffers = {name: torch.stack([buffer] * client_count) for name, buffer in self.buffers.items()}
        return row.expand(client_count, -1), buffers

    def compute_initial_gradients(self, batches: Sequence[Batch], eval_mode: bool = False) -> _GradientsAndLosses:
        """Call `compute_gradients` on the initial model."""
        return self.compute_gradients(*self.create_initial_state(len(batches)), batches, eval_mode)

    def compute_gradients(
        self, weights: Tensor, buffers: Tensors, batches: Sequence[Batch], eval_mode: bool = False, lanes: Lanes = None
    ) -> _GradientsAndLosses:
        """Return a matrix of per-client gradients for each parameter, and the losses. Update `buffers` in place.

        The model may edit `weights`. Short batches are padded, which requires `is_row_independent`.
        An error from any client fails the group. With `lanes`, only those results are valid, and each loss is
        computed independently of the other lanes.
        """
        is_unbatched, first = len(batches) == 1, batches[0]
        parameters = self.unflatten_parameters(weights).items()
        # Unlike `detach`, `data` has its own version counter, so an edit of one parameter leaves the others valid.
        leaves = {name: (tensor[0] if is_unbatched else tensor).data.requires_grad_() for name, tensor in parameters}
        with self._isolate_pass(eval_mode=eval_mode, row_count=first.row_count):
            if is_unbatched:  # Without vmap, which some layers do not support.
                client_buffers = {name: buffer[0] for name, buffer in buffers.items()}
                outputs = self._forward(first.tree_spec, first.tensors, leaves | client_buffers)
                losses, output_gradients = self.loss.compute_client_loss(outputs, first.targets)
            else:
                stacked, row_counts = stack_batches(batches), [batch.row_count for batch in batches]
                outputs = self._compute_group_outputs(first, stacked, leaves | buffers)
                if weights.stride(0) == 0 and any(leaf._version for leaf in leaves.values()):
                    raise RuntimeError("the model edits its weights, of which a group has one copy")
                losses, output_gradients = self.loss.compute_group_losses(outputs, stacked[-1], row_counts, lanes)
            # Unlike `torch.func.grad`, this also runs any custom autograd function.
            scalar = _attach_gradient(outputs, output_gradients)
            gradients = torch.autograd.grad(scalar, list(leaves.values()), materialize_grads=True)
        return [gradient.to_dense().reshape(len(weights), -1).float() for gradient in gradients], losses.reshape(-1)

    def dry_run(self, batch: Batch) -> DryRunResult:
        """Run a forward pass of the initial model, without side effects."""
        copies = self._copy_tensors({})
        weights = {tensor.untyped_storage().data_ptr() for tensor in (*copies.values(), *self.module.parameters())}
        sizes = []

        def record_size(tensor: Tensor) -> None:
            if tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() not in weights:
                sizes.append(tensor.nbytes)

        hooks = torch.autograd.graph.saved_tensors_hooks(record_size, lambda packed: packed)
        with self._isolate_pass(row_count=batch.row_count), hooks:
            outputs = self._forward(batch.tree_spec, batch.tensors, copies).detach()
        changed = [
            name for name, buffer in self.buffers.items() if not buffer.allclose(copies[name], 0, 0, equal_nan=True)
        ]
        working_bytes = sum(sizes) + 3 * outputs.nbytes + sum(tensor.nbytes for tensor in batch.tensors)
        return DryRunResult(outputs, working_bytes, changed)

    def compute_outputs(self, batch: Batch, tensors: Tensors) -> Tensor:
        """Run a forward pass in eval mode, with copies of `tensors` in place of the initial ones."""
        with self._isolate_pass(eval_mode=True), torch.no_grad():
            return self._forward(batch.tree_spec, batch.tensors, self._copy_tensors(tensors))

    def is_row_independent(self, template: Batch) -> bool:
        """Return whether a row's outputs are independent of the rest of its batch, unlike under BatchNorm.

        The probe uses dummy rows, so that one client's data cannot decide whether another's batch is padded.
        """
        if not any(layer.training or layer.running_mean is None for layer in self._batch_norms):
            with suppress_user_errors():  # The model may reject dummy rows.
                return self._probe_row_independence(template.make_dummy_batch(2))
        return False

    @contextmanager
    def enter_probe_mode(self) -> Iterator[None]:
        """Make results comparable: fix the seed, and disable cuDNN, which rounds to TF32 and sums in any order."""
        with model.seed_torch(0, self.device):  # Its lock also guards the flag.
            was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
            try:
                yield
            finally:
                torch.backends.cudnn.enabled = was_enabled

    def _probe_row_independence(self, batch: Batch) -> bool:
        def compute_outputs(rows: list[int], *, eval_mode: bool) -> Tensor:
            with self._isolate_pass(eval_mode=eval_mode), self.enter_probe_mode(), torch.no_grad():
                tensors = self._copy_tensors({})
                for name in self.parameters:  # Weights that leave no branch at zero.
                    tensors[name] += 0.05 * torch.randn_like(tensors[name])
                return self._forward(batch.tree_spec, batch.select_rows(rows).tensors, tensors)

        def are_close(first: Tensor, second: Tensor) -> bool:
            return bool((first - second).abs().max() <= 1e-5 * first.abs().max())

        mixed, repeated = (compute_outputs(rows, eval_mode=False) for rows in ([0, 1, 1], [0, 0, 0]))
        short, long = (compute_outputs(rows, eval_mode=True) for rows in ([0, 1], [0, 1, 1, 1, 1]))
        if (len(mixed), len(short), len(long)) != (3, 2, 5) or self.dry_run(batch).changed_buffers:
            return False
        # Two rows with the same outputs would prove nothing.
        return are_close(mixed[0], repeated[0]) and are_close(short, long[:2]) and not are_close(short[0], short[1])

    def _compute_group_outputs(self, template: Batch, batch_tensors: list[Tensor], tensors: Tensors) -> Tensor:
        def compute_outputs(inputs: list[Tensor], tensors: Tensors) -> Tensor:
            # vmap has no rule for a CPU's fused attention, and hides `requires_grad` from CUDA's.
            with VmapKernelMode(), sdpa_kernel(SDPBackend.MATH):
                return self._forward(template.tree_spec, inputs, tensors, is_copy=True)

        if self._uses_channels_last:
            batch_tensors = list(map(to_channels_last, batch_tensors))
        outputs: Tensor = torch.vmap(compute_outputs, randomness="different")(batch_tensors, tensors)
        return outputs

    def _copy_tensors(self, replacements: Tensors) -> Tensors:
        return {
            name: replacements.get(name, initial).detach().to(initial, copy=True).requires_grad_(initial.requires_grad)
            for name, initial in (self.parameters | self.buffers).items()
        }

    @contextmanager
    def _isolate_pass(self, *, eval_mode: bool = False, row_count: int | None = None) -> Iterator[None]:
        """Set the layers' modes for one pass, and restore all attributes. A single row uses running statistics."""
        try:
            for layer in self._training_layers if eval_mode else self._batch_norms if row_count == 1 else ():
                layer.training = False
            for layer in self._recurrent_layers:  # cuDNN has no gradient in eval mode.
                layer.training, layer.dropout = True, layer.dropout * layer.training
            with torch.enable_grad():
                yield
        finally:
            self._saved_attributes.restore()


def _attach_gradient(outputs: Tensor, output_gradients: Tensor) -> Tensor:
    """Return a scalar with this gradient in `outputs`. With `grad_outputs`, autograd takes 0.7 s to import sympy."""
    view = outputs.view_as(outputs)
    view.register_hook(lambda _: output_gradients)  # type: ignore[no-untyped-call]
    return view.sum()
