"""Grouping and padding must preserve each client's unbatched gradient."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from shufflefl_mq import Task
from shufflefl_mq.training.data.batch import Batch
from shufflefl_mq.training.gradients.grouped import GroupedGradients, MemoryLimit, plan_client_groups
from shufflefl_mq.training.gradients.kernels import VmapKernelMode
from shufflefl_mq.training.gradients.network import Network
from shufflefl_mq.training.model import build_model

SIZES = [3, 9, 2, 3, 7, 3, 9]


def create_batches(sizes=SIZES, shape=(4,)):
    generator = torch.Generator().manual_seed(0)
    return [
        Batch.from_inputs(torch.randn(n, *shape, generator=generator), torch.randint(3, (n,), generator=generator))
        for n in sizes
    ]


class WrappedLinear(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.middle, self.linear, self.gate = middle, nn.Linear(4, 3), nn.Parameter(torch.zeros(()))

    def forward(self, inputs):
        return self.middle(self, self.linear(inputs))


class Recurrent(nn.Module):
    def __init__(self, layer, **options):
        super().__init__()
        self.layer, self.head = layer(2, 5, batch_first=True, **options), nn.LazyLinear(3)
        self(torch.ones(1, 4))

    def forward(self, inputs):
        outputs, state = self.layer(inputs.view(-1, 2, 2))
        state = state if isinstance(state, tuple) else (state,)
        return self.head(torch.cat([outputs.flatten(1), *(tensor.transpose(0, 1).flatten(1) for tensor in state)], 1))


class StatefulLoss(nn.Module):
    """A loss that keeps what it first saw."""

    first = None

    def forward(self, outputs, targets):
        self.first = outputs.detach().mean() if self.first is None else self.first
        return F.cross_entropy(outputs * self.first, targets)


def count_exact_passes(create_model, loss=F.cross_entropy, sizes=SIZES, shape=(4,)):
    """The forward passes of a call, once its gradients and losses have matched those of plain torch."""
    task, client_batches = Task(model=create_model, loss=loss), create_batches(sizes, shape)
    network, passes = Network(task), []
    gradients = GroupedGradients(network, 1 << 25)
    gradients(*network.create_initial_state(len(client_batches)), client_batches)
    gradient, network.compute_gradients = (
        network.compute_gradients,
        lambda *a, **k: passes.append(1) or gradient(*a, **k),
    )
    result = gradients(*network.create_initial_state(len(client_batches)), client_batches)
    for index, batch in enumerate(client_batches):
        plain = build_model(task)
        value = (type(loss)() if isinstance(loss, StatefulLoss) else loss)(plain(batch.inputs), batch.targets)
        if (weights := getattr(loss, "weight", None)) is not None:  # Divided by the row count instead.
            value = value * weights[batch.targets[batch.targets != loss.ignore_index]].mean() * (1 / weights).mean()
        tensors = torch.autograd.grad(value, list(plain.parameters()), materialize_grads=True)
        torch.testing.assert_close(result.gradients[index], torch.cat([tensor.flatten() for tensor in tensors]))
        torch.testing.assert_close(result.losses[index], value.detach(), equal_nan=True)
    return len(passes)


@pytest.mark.parametrize(
    "loss",
    [
        F.cross_entropy,
        nn.CrossEntropyLoss(torch.tensor([1.0, 2, 9]), ignore_index=1, label_smoothing=0.1),
        nn.CrossEntropyLoss(reduction="sum"),
        lambda outputs, targets: F.cross_entropy(outputs, targets) + outputs.var(0).sum(),
        StatefulLoss(),
    ],
    ids=["plain", "weighted", "a sum", "across rows", "with a memory"],
)
def test_clients_of_different_sizes_share_one_pass_under_any_loss(loss):
    assert count_exact_passes(lambda: nn.Linear(4, 3), loss) == 1


@pytest.mark.parametrize(
    "create_model",
    [
        lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3, track_running_stats=False)),
        lambda: WrappedLinear(lambda _, rows: rows / len(rows)),
        lambda: WrappedLinear(lambda layer, rows: rows - rows.mean(0) if layer.training else rows),
        lambda: WrappedLinear(lambda layer, rows: rows + layer.gate * rows.mean(0)),
    ],
    ids=["batch statistics", "the batch's size", "only in training", "behind a zero"],
)
def test_a_model_that_mixes_rows_is_never_padded(create_model):
    assert count_exact_passes(create_model) == len(set(SIZES))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (nn.LSTM, {}),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 3}),
        (nn.LSTM, {"bias": False, "proj_size": 3}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}),
        (nn.RNN, {"bias": False}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_recurrent_layers_share_one_pass(layer, options):
    assert count_exact_passes(lambda: Recurrent(layer, **options)) == 1


class SelfAttention(nn.Module):
    def __init__(self, create_options, **options):
        super().__init__()
        self.create_options, self.head = create_options, nn.Linear(12, 3)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True, **options)

    def forward(self, inputs):
        outputs, _ = self.attention(inputs, inputs, inputs, **{"need_weights": False} | self.create_options(inputs))
        return self.head(outputs.flatten(1))


CAUSAL_MASK = torch.ones(3, 3, dtype=torch.bool).triu(1)


@pytest.mark.parametrize(
    ("create_options", "options"),
    [
        (lambda _: {}, {"bias": False}),
        (lambda _: {"attn_mask": CAUSAL_MASK, "is_causal": True}, {}),
        (lambda inputs: {"key_padding_mask": inputs[..., 0] > 1}, {}),
        (lambda inputs: {"key_padding_mask": inputs[..., 0] > 1, "attn_mask": CAUSAL_MASK}, {}),
        (lambda _: {"need_weights": True}, {}),
        (lambda _: {}, {"add_bias_kv": True}),
    ],
    ids=["no bias", "causal", "padding", "both masks", "with weights", "key bias"],
)
def test_attention_shares_one_pass(create_options, options):
    assert count_exact_passes(lambda: SelfAttention(create_options, **options), shape=(3, 4)) == 1


def test_a_token_out_of_range_fails_and_never_reaches_the_next_clients_table():
    network = Network(Task(model=lambda: nn.Embedding(4, 3), loss=F.cross_entropy))
    gradients, labels = GroupedGradients(network, 1 << 25), torch.tensor([0, 1])
    valid_batch = Batch.from_inputs(torch.tensor([0, 1]), labels)
    baseline = gradients(*network.create_initial_state(3), [valid_batch] * 3)
    for token in 6, -2:
        result = gradients(
            *network.create_initial_state(3),
            [valid_batch, Batch.from_inputs(torch.tensor([0, token]), labels), valid_batch],
        )
        assert list(result.errors) == [1]
        torch.testing.assert_close(result.gradients[::2], baseline.gradients[::2])


def test_a_layer_that_vmap_gets_wrong_trains_one_client_at_a_time():
    class Padded(nn.Embedding):
        def forward(self, inputs):
            return torch.embedding(self.weight, (inputs[:, 0] > -9).long(), 1) + self.weight[0]

    assert count_exact_passes(lambda: Padded(2, 3)) == len(SIZES)


def test_clients_that_take_the_same_branch_on_a_mask_stay_together():
    class Masked(nn.Linear):
        def forward(self, inputs):
            mask = inputs > -1.5
            return super().forward(inputs if mask.all() else inputs * mask)

    assert len({bool((batch.inputs > -1.5).all()) for batch in create_batches()}) == 2
    assert count_exact_passes(lambda: Masked(4, 3)) == 3  # The whole group, which diverges, and its two branches.


@pytest.mark.parametrize(
    "middle",
    [nn.BatchNorm1d(3, track_running_stats=False), WrappedLinear(lambda _, rows: rows - rows.mean(0))],
    ids=["BatchNorm", "by hand"],
)
def test_no_clients_data_decides_whether_another_is_padded(middle):
    def create_model():
        return nn.Sequential(nn.Linear(4, 3), middle) if isinstance(middle, nn.BatchNorm1d) else middle

    network, (batch, neighbour) = Network(Task(model=create_model, loss=F.cross_entropy)), create_batches([3, 9])
    unbatched = GroupedGradients(network, 1 << 25)(*network.create_initial_state(1), [batch]).gradients[0]
    for gap in 0, 1e-6, 1e-4, 1:
        neighbour.inputs[-1] = neighbour.inputs[0] + gap
        result = GroupedGradients(network, 1 << 25)(*network.create_initial_state(2), [batch, neighbour])
        torch.testing.assert_close(result.gradients[0], unbatched)


def test_dummy_rows_do_not_depend_on_client_data():
    one, other = (batch.make_dummy_batch(2) for batch in create_batches([3, 9]))
    torch.testing.assert_close(one.tensors, other.tensors)


def test_dropout_does_not_prevent_padding():
    network = Network(Task(model=lambda: nn.Sequential(nn.Dropout(), nn.Linear(4, 3)), loss=F.cross_entropy))
    assert network.is_row_independent(create_batches([5])[0])


def test_many_clients_of_many_sizes_get_exact_gradients():
    assert count_exact_passes(lambda: nn.Linear(4, 3), sizes=np.arange(40) % 13 + 1) >= 1


@pytest.mark.parametrize(
    ("client_bytes", "element_bytes", "groups"),
    [
        (1, 1, [[0, 1, 2, 3, 4]]),
        (400_000, 1, [[0, 1], [2, 3], [4]]),
        (1, 100, [[0, 1], [2, 3, 4]]),
        (1, 10_000, [[0], [1], [2], [3], [4]]),
        (1, 1000, [[0], [1], [2, 3, 4]]),
    ],
    ids=["free padding", "little memory", "costly padding", "large batches", "only small batches"],
)
def test_the_plan_follows_the_sizes_in_bytes(client_bytes, element_bytes, groups):
    assert (
        list(
            plan_client_groups(
                create_batches([100, 99, 6, 5, 4]),
                MemoryLimit(1 << 20, client_bytes, element_bytes, tensor_count=6),
                allow_padding=True,
            )
        )
        == groups
    )


def test_a_model_that_rejects_dummy_rows_is_still_checked_against_plain_torch():
    class RejectsDummyRows(nn.Embedding):
        def forward(self, inputs):
            if not torch._C._functorch.is_batchedtensor(inputs) and (inputs[0] == 1).all():
                raise ValueError("not a real row")
            return torch.embedding(self.weight, (inputs[:, 0] > -9).long(), 1) + self.weight[0]

    assert count_exact_passes(lambda: RejectsDummyRows(2, 3), sizes=[3] * 4) == 4


class InTraining(nn.Module):
    """Code that no probe in eval mode would reach."""

    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, maps):
        return self.step(maps) if self.training else maps


def edit_through_a_view(maps):
    maps.view(len(maps), -1)[:, ::2] = 0
    return maps


def view_with_strides(maps):
    return maps.as_strided(maps.shape, (36, 9, 3, 1))


@pytest.mark.parametrize(
    ("middle", "is_grouped"),
    [
        (lambda: nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(3, 1, 1)), True),
        (lambda: nn.GroupNorm(2, 4), True),
        (lambda: InTraining(edit_through_a_view), True),
        (lambda: InTraining(view_with_strides), False),
    ],
)
def test_image_memory_layout_does_not_change_gradients(middle, is_grouped):
    def create_model():
        return nn.Sequential(
            nn.Conv2d(1, 4, 2, padding=1), middle(), nn.Conv2d(4, 3, 2), nn.Flatten(), nn.Linear(12, 3)
        )

    assert (count_exact_passes(create_model, shape=(1, 2, 2)) < len(SIZES)) == is_grouped


def test_grouped_dropout_is_independent_by_client_and_preserves_the_mean():
    torch.manual_seed(0)
    with VmapKernelMode():
        outputs = torch.vmap(nn.Dropout(0.3), randomness="different")(torch.ones(2, 333, 301))
    assert (outputs == 0).float().mean((1, 2)).tolist() == pytest.approx([0.3, 0.3], abs=0.01)
    assert (outputs == 0).all(0).float().mean() == pytest.approx(0.09, abs=0.01)
    assert outputs.max() == pytest.approx(1 / 0.7, rel=1e-4)


def halve_the_weights(layer, *_):
    with torch.no_grad():
        layer.weight.mul_(0.5)


def create_hooked_layer():
    layer = nn.Linear(4, 3)
    layer.register_forward_pre_hook(halve_the_weights)
    return layer


def create_patched_layer():
    layer = nn.Linear(4, 3)
    layer.forward = lambda inputs: halve_the_weights(layer) or F.linear(inputs, layer.weight, layer.bias)
    return layer


@pytest.mark.filterwarnings("ignore:Use of masked_fill_ on expanded tensors")
def test_a_clients_edit_of_the_weights_does_not_reach_its_group():
    class MasksWeights(nn.Linear):
        def forward(self, inputs):
            with torch.no_grad():
                self.weight.masked_fill_(inputs[:1] < 0, 0)
            return super().forward(inputs)

    count_exact_passes(lambda: MasksWeights(4, 3), sizes=[3] * 4)


@pytest.mark.parametrize("create_model", [create_hooked_layer, create_patched_layer])
def test_a_builtin_layer_with_user_code_gets_a_copy_of_the_weights(create_model):
    network = Network(Task(model=create_model, loss=F.cross_entropy))
    rows, buffers = network.create_initial_state(len(SIZES))
    before = rows.clone()
    assert not GroupedGradients(network, 1 << 25)(rows, buffers, create_batches()).errors
    assert torch.equal(rows, before)
