import gc
import math
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import TensorDataset

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.layout import unflatten_weights
from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.training.model import (
    build_global_model,
    build_personal_model,
    create_initial_weights,
    decode_personal_tensors,
)
from shufflefl_mq.training.task import Task
from shufflefl_mq.training.trainer import Trainer


def create_dataset(count, seed=0, shift=0.0):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs + shift, inputs[:, :3].argmax(1))


def create_classifier(model=lambda: nn.Linear(4, 3), **options):
    return Task(model=model, loss=cross_entropy, **options)


def train_clients(task, datasets, states=None, *, isolates_clients=True, **settings):
    weights = create_initial_weights(task)
    weights.flags.writeable = False
    trainer = Trainer(task, datasets, TrainingSettings(**settings), isolates_clients=isolates_clients)
    return trainer.train(weights, range(len(datasets)), states or [None] * len(datasets))[:2]


def create_mlp_factory(*middle):
    return lambda: nn.Sequential(nn.Linear(4, 6), *(layer() for layer in middle), nn.Tanh(), nn.Linear(6, 3))


def create_cnn():
    return nn.Sequential(nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 3, 2), nn.GroupNorm(1, 3), nn.Flatten())


def create_tied_model():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


class Branching(nn.Linear):
    """Its control flow depends on values, which vmap cannot run."""

    def __init__(self):
        super().__init__(4, 3)
        self.unused = nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        return super().forward(inputs if inputs.sum().item() > 0 else -inputs)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 3, batch_first=True)

    def forward(self, inputs):
        return self.lstm(inputs.unsqueeze(2))[0][:, -1]


class OutputMean(nn.Linear):
    """It writes a buffer without `no_grad`, so that the buffer requires a gradient."""

    def __init__(self):
        super().__init__(4, 3)
        self.mean = nn.Buffer(torch.zeros(3))

    def forward(self, inputs):
        self.mean.copy_((outputs := super().forward(inputs)).mean(0))
        return outputs


class Unreadable(TensorDataset):
    def __getitem__(self, index):
        raise OSError("the disk is gone")


create_batch_norm_model = create_mlp_factory(lambda: nn.BatchNorm1d(6))
MODELS = [create_mlp_factory(), create_cnn, create_tied_model, create_batch_norm_model, Branching, Recurrent]


@pytest.mark.parametrize("isolates_clients", [True, False])
@pytest.mark.parametrize("model", [*MODELS, OutputMean])
def test_one_step_is_plain_torchs_gradient_for_clients_of_unequal_size(model, isolates_clients):
    task, datasets = (
        create_classifier(model),
        [create_dataset(count, seed) for seed, count in enumerate([5, 9, 5, 2, 9, 5, 1, 70])],
    )
    updates, _ = train_clients(task, datasets, isolates_clients=isolates_clients, personal_learning_rate=0.5)
    for update, dataset in zip(updates, datasets, strict=True):
        plain = build_global_model(task, create_initial_weights(task))
        loss = cross_entropy(plain(dataset.tensors[0]), dataset.tensors[1])
        gradients = torch.autograd.grad(loss, list(plain.parameters()), materialize_grads=True)
        np.testing.assert_allclose(update, 0.5 * torch.cat([g.flatten() for g in gradients]), atol=1e-5)


@pytest.mark.parametrize("model", MODELS)
def test_an_update_does_not_depend_on_other_clients_in_the_call(model):
    task, steps = create_classifier(model), {"local_rounds": 2, "inner_steps": 2}
    baseline, baseline_states = train_clients(task, [create_dataset(8), create_dataset(8, 1)], **steps)
    with_nan, with_nan_states = train_clients(
        task, [create_dataset(8), create_dataset(8, 2, shift=float("nan"))], **steps
    )
    assert baseline[0].tolist() == with_nan[0].tolist()
    assert baseline_states[0] == with_nan_states[0]
    np.testing.assert_allclose(baseline[0], train_clients(task, [create_dataset(8)], **steps)[0][0], atol=1e-5)


@pytest.mark.parametrize(
    "invalid_dataset",
    [
        create_dataset(8, shift=float("nan")),
        create_dataset(8, shift=float("inf")),
        TensorDataset(torch.ones(8, 4), torch.full((8,), 7)),
        TensorDataset(torch.ones(8, 5), torch.zeros(8, dtype=torch.long)),
        Unreadable(torch.ones(8)),
    ],
    ids=["nan", "infinity", "label out of range", "another width", "unreadable"],
)
def test_a_failing_client_has_no_update_keeps_its_state_and_affects_no_other(invalid_dataset, caplog):
    healthy, old_states = train_clients(create_classifier(), [create_dataset(8, seed) for seed in range(4)])
    with caplog.at_level("INFO"):
        updates, states = train_clients(
            create_classifier(),
            [create_dataset(8), invalid_dataset, invalid_dataset, create_dataset(8, 3)],
            [*old_states[:2], None, None],
        )
    assert np.isnan(updates[1:3]).all()
    assert states[1:3] == [old_states[1], b""]
    np.testing.assert_allclose(updates[[0, 3]], healthy[[0, 3]], atol=1e-6)
    assert [(log.levelname, log.msg["client"]) for log in caplog.records] == [("WARNING", 1), ("WARNING", 2)]


@pytest.mark.parametrize("isolates_clients", [True, False])
def test_vmap_is_disabled_once_for_a_model_that_it_cannot_run(isolates_clients, caplog):
    task = create_classifier(Branching)
    trainer = Trainer(
        task, [create_dataset(8), create_dataset(8, 1)] * 4, TrainingSettings(), isolates_clients=isolates_clients
    )
    with caplog.at_level("INFO"):
        for _ in range(3):
            trainer.train(create_initial_weights(task), [0, 1], [None, None])
    assert [log.levelname for log in caplog.records] == ["INFO"]


def test_alike_clients_share_one_forward_pass_and_large_activations_split_them():
    def count_passes(width):
        calls = []

        def model():
            wide = nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Upsample(width), nn.Conv1d(1, 3, 1), nn.Tanh())
            wide.register_forward_hook(lambda *_: calls.append(1))
            return nn.Sequential(wide, nn.AdaptiveAvgPool1d(1), nn.Flatten())

        assert np.isfinite(
            train_clients(create_classifier(model), [create_dataset(8)] * 12, isolates_clients=False)[0]
        ).all()
        return len(calls) - 4  # One pass measures the memory, and three compare vmap with plain torch.

    assert count_passes(4) == 1
    assert count_passes(50_000) >= 3


def test_an_unassigned_key_has_no_update_and_no_failure(caplog):
    task = create_classifier(create_batch_norm_model)
    trainer = Trainer(task, [None, create_dataset(8)], TrainingSettings())
    trainer.validate_data()
    trained = trainer.train(create_initial_weights(task), [0, 1], [None, None])
    assert np.isnan(trained.updates).all(1).tolist() == np.isnan(trained.losses).tolist() == [True, False]
    assert (trained.states[0], trained.failures, caplog.records) == (b"", {}, [])
    assert trainer.personalise(create_initial_weights(task), [0], [None]) == [b""]


def test_train_returns_the_global_models_loss_and_the_cause_of_each_failure():
    task, wide = create_classifier(), TensorDataset(torch.ones(8, 5), torch.zeros(8))
    trainer = Trainer(
        task,
        [create_dataset(8), create_dataset(8, shift=math.nan), [], wide, create_dataset(3)],
        TrainingSettings(inner_steps=3),
    )
    trained = trainer.train(create_initial_weights(task), range(5), [None] * 5)
    assert trained.failures == {1: "NaN or infinity", 2: "bad data", 3: "RuntimeError"}
    plain = build_global_model(task, create_initial_weights(task))
    first, last = (cross_entropy(plain(x), y).item() for x, y in (create_dataset(8).tensors, create_dataset(3).tensors))
    np.testing.assert_allclose(trained.losses, [first, math.nan, math.nan, math.nan, last], rtol=1e-5)


def test_layers_whose_buffers_go_stale_in_the_global_model_are_named():
    def find_stale_layers(model, personal=()):
        return Trainer(
            create_classifier(model, personal=personal), [create_dataset(8)], TrainingSettings()
        ).find_stale_layers()

    assert find_stale_layers(create_batch_norm_model, personal="1") == ["1 (BatchNorm1d)"]
    assert (
        find_stale_layers(create_batch_norm_model)
        == find_stale_layers(lambda: create_batch_norm_model().eval())
        == find_stale_layers(create_mlp_factory())
        == []
    )


def test_a_personal_batch_norms_buffers_stay_with_each_client_and_carry_over():
    task, datasets = (
        create_classifier(create_batch_norm_model, personal="1"),
        [create_dataset(8), create_dataset(8, shift=5)] * 4,
    )
    updates, states = train_clients(task, datasets, train_clients(task, datasets)[1])
    assert updates.shape[1] == sum(parameter.numel() for parameter in create_batch_norm_model().parameters()) - 12
    for state, dataset in zip(states, datasets, strict=True):
        plain = build_global_model(task, create_initial_weights(task)).train()
        for _ in range(2):
            plain(dataset.tensors[0])
        torch.testing.assert_close(dict(build_personal_model(task, state).named_buffers()), dict(plain.named_buffers()))
        assert plain[1].num_batches_tracked == 2


def test_a_buffer_may_hold_infinities_by_design():
    class Masked(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("mask", torch.tensor([0, 0, 0, -torch.inf]))

        def forward(self, inputs):
            return super().forward(inputs) + self.mask

    assert np.isfinite(train_clients(create_classifier(Masked), [create_dataset(8), create_dataset(8, 1)])[0]).all()


def test_tied_weights_are_sent_once_and_stay_tied():
    task = create_classifier(create_tied_model)
    updates, states = train_clients(task, [create_dataset(8), create_dataset(8, 1)])
    assert updates.shape == (2, 16 + 4 + 4)
    for model in build_global_model(task, updates[0]), build_personal_model(task, states[0]):
        assert model[0].weight is model[2].weight


def test_frozen_layers_are_neither_sent_nor_stored_and_keep_their_mode():
    def model():
        backbone = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6)).requires_grad_(False).eval()
        return nn.Sequential(backbone, nn.Linear(6, 3))

    updates, states = train_clients(create_classifier(model), [create_dataset(8), create_dataset(8, 1)])
    tensors = decode_personal_tensors(states[0])
    assert updates.shape == (2, 21)
    assert "0.0.weight" not in tensors
    assert tensors["0.1.num_batches_tracked"] == 0


def test_personal_layers_are_not_sent_and_persist_between_calls():
    task, datasets = create_classifier(create_mlp_factory(), personal=("2",)), [create_dataset(8), create_dataset(8, 1)]
    updates, first = train_clients(task, datasets)
    _, second = train_clients(task, datasets, first)
    assert updates.shape == (2, 30)
    fresh = build_global_model(task, create_initial_weights(task))[2].weight
    once, twice = (decode_personal_tensors(states[0])["2.weight"] - fresh for states in (first, second))
    assert twice.norm() > 1.8 * once.norm() > 0
    assert not torch.equal(decode_personal_tensors(first[0])["2.weight"], decode_personal_tensors(first[1])["2.weight"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_float_types_train_and_keep_their_type(dtype):
    task, datasets = (
        create_classifier(lambda: create_mlp_factory()().to(dtype)),
        [create_dataset(8), create_dataset(8, 1)],
    )
    updates, states = train_clients(task, datasets)
    exact, _ = train_clients(create_classifier(create_mlp_factory()), datasets)
    assert updates.dtype == np.float32
    assert np.linalg.norm(updates - exact) < 0.05 * np.linalg.norm(exact)
    assert {tensor.dtype for tensor in decode_personal_tensors(states[0]).values()} == {dtype}
    assert build_global_model(task, updates[0])[0].weight.dtype == dtype


def test_dropout_differs_between_clients_and_is_off_in_the_personal_model():
    torch.manual_seed(0)
    task = create_classifier(create_mlp_factory(nn.Dropout))
    updates, states = train_clients(task, [create_dataset(8)] * 2)
    assert np.isfinite(updates).all()
    assert not np.allclose(updates[0], updates[1])
    assert not build_personal_model(task, states[0]).training


def test_a_large_client_samples_a_new_batch_in_each_call():
    task = Task(model=lambda: nn.Linear(50, 1, bias=False), loss=mse_loss)
    datasets = [TensorDataset(torch.eye(50)[:count], torch.full((count,), 9.0)) for count in (50, 40)]
    trainer = Trainer(task, datasets, TrainingSettings(batch_size=10))
    first, second = (trainer.train(np.zeros(50, np.float32), [0, 1], [None] * 2)[0] != 0 for _ in range(2))
    assert first.sum(1).tolist() == [10, 10]
    assert not first[1, 40:].any()
    assert (first != second).any()


def test_a_column_of_outputs_is_not_broadcast_against_a_row_of_targets():
    task = Task(model=lambda: nn.Linear(4, 1), loss=mse_loss)
    inputs, targets = create_dataset(8).tensors[0], np.arange(8.0)
    updates, _ = train_clients(task, [list(zip(inputs, y, strict=True)) for y in (targets, targets[:, None])])
    np.testing.assert_allclose(updates[0], updates[1], atol=1e-6)


def test_features_are_computed_once_for_each_client():
    seen = []
    task = create_classifier(features=lambda batch: seen.append(len(batch)) or batch[:, :4])
    trainer = Trainer(task, [create_dataset(8), create_dataset(5)], TrainingSettings())
    for _ in range(3):
        trainer.train(create_initial_weights(task), [1], [None])
    assert seen == [5]


def test_a_state_is_a_safetensors_file_with_a_version():
    _, states = train_clients(
        create_classifier(create_batch_norm_model), [create_dataset(8), create_dataset(8, 1)], warm_start=0.5
    )
    tensors = safetensors.torch.load(states[1])
    assert tensors.keys() == {*create_batch_norm_model().state_dict(), ".last_update", ".format"}


@pytest.mark.parametrize(("personal", "is_saved"), [((), False), (["2"], True)])
def test_a_simulation_saves_a_state_only_if_the_next_call_needs_it(personal, is_saved):
    task = create_classifier(create_mlp_factory(), personal=personal)
    trainer = Trainer(task, [create_dataset(8)], TrainingSettings(), always_save_states=False)
    updates, states, *_ = trainer.train(create_initial_weights(task), [0], [None])
    np.testing.assert_array_equal(updates, train_clients(task, [create_dataset(8)])[0])
    assert bool(states[0]) == is_saved
    assert trainer.personalise(create_initial_weights(task), [0], states)[0]


def test_one_step_leaves_the_personal_model_one_update_from_the_global_one():
    task = create_classifier(create_mlp_factory())
    trainer = Trainer(task, [create_dataset(8), create_dataset(8, 1)], TrainingSettings())
    updates, states, *_ = trainer.train(create_initial_weights(task), [1, 0], [None, None])
    expected = unflatten_weights(trainer.layout, create_initial_weights(task) - updates[1])
    torch.testing.assert_close(decode_personal_tensors(states[1]), {k: torch.tensor(v) for k, v in expected.items()})


def test_fine_tuning_stays_finite_on_unscaled_data():
    task = Task(model=lambda: nn.Linear(4, 1), loss=mse_loss)
    trainer = Trainer(task, [TensorDataset(1e4 * create_dataset(8).tensors[0], torch.ones(8))], TrainingSettings())
    (state,) = trainer.personalise(create_initial_weights(task), [0], [None])
    assert decode_personal_tensors(state)["weight"].abs().max() < 10


@pytest.mark.parametrize("device", ["gpu", "cuda:99"])
def test_a_missing_device_is_named(device):
    with pytest.raises(UserError, match=f"cannot use device '{device}'"):
        Trainer(create_classifier(), [], TrainingSettings(), device=device)


def test_updates_are_freed_without_waiting_for_the_garbage_collector():
    gc.disable()
    try:
        updates = weakref.ref(train_clients(create_classifier(), [create_dataset(8), create_dataset(8, 1)])[0])
        assert updates() is None
    finally:
        gc.enable()
