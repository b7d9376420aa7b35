"""Exported models with frozen weights, and `start_from` across descriptions of a table."""

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import TensorDataset

from shufflefl_mq import Task, UserError, load_model, personalise, simulate, table_task
from shufflefl_mq.config.run_file import UserSettings
from shufflefl_mq.inference.export import export_model
from shufflefl_mq.storage.model_files import ModelMetadata
from shufflefl_mq.tasks.experiment import Experiment
from shufflefl_mq.training import frozen
from shufflefl_mq.training.model import build_global_model, build_model
from tests.sites.test_site import Site
from tests.support.tables import write_rows

INPUTS = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(INPUTS, (INPUTS[:, 0] > 0).long())


class RandomFeatures(nn.Module):
    """A frozen layer, a random buffer, a tied personal layer and a shared head."""

    def __init__(self, base_scale=1.0):
        super().__init__()
        self.base = nn.Linear(4, 8).requires_grad_(False)
        self.base.weight.mul_(base_scale)
        self.register_buffer("order", torch.randperm(8))
        self.adapter = nn.Linear(8, 8)
        self.tied_adapter = self.adapter
        self.head = nn.Linear(8, 2)

    def forward(self, inputs):
        return self.head(self.tied_adapter(self.base(inputs).relu()[:, self.order]))


TASK = Task(model=RandomFeatures, loss=nn.CrossEntropyLoss(), data=DATA, personal="adapter")
OTHER_BASE = replace(TASK, model=lambda: RandomFeatures(2.0))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Each kind of file, with the model that it must give."""
    root = tmp_path_factory.mktemp("exported")
    config = {"training": {"alone_steps": 0, "final_steps": 3, "final_learning_rate": 0.1}}
    result = simulate(TASK, clients=4, rounds=2, epsilon=100, seed=1, config=config, folder=root / "run")
    export_model(root / "run/analyzer", root / "global")
    export_model(root / "run/client", root / "personal", client=2)
    fitted = personalise(TASK, root / "global", DATA, out=root / "fitted")
    models = {"global": result.model, "personal": result.personal_model(2), "fitted": fitted}
    return {kind: (root / kind, model) for kind, model in models.items()}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["global", "personal", "fitted"])
def test_exported_file_gives_the_trained_model_under_any_seed(exported, kind):
    path, expected = exported[kind]
    model = build_model(TASK, seed=99).eval()
    model.load_state_dict(safetensors.torch.load_file(path), strict=False)
    torch.testing.assert_close(model(INPUTS), expected(INPUTS))
    torch.testing.assert_close(load_model(TASK, path)(INPUTS), expected(INPUTS))
    with pytest.raises(UserError, match="other frozen weights"):
        load_model(OTHER_BASE, path)


@pytest.mark.slow
def test_personalise_and_start_from_reject_another_base(exported):
    path, expected = exported["global"]
    settings = UserSettings({"start_from": str(path)})
    with pytest.raises(UserError, match="other frozen weights"):
        personalise(OTHER_BASE, path, DATA)
    with pytest.raises(UserError, match=r"cannot start from.*other frozen weights"):
        Experiment.from_settings(settings, OTHER_BASE)
    unfrozen = replace(TASK, model=lambda: RandomFeatures().requires_grad_(), personal=())
    for task in (TASK, unfrozen):
        started = build_global_model(task, Experiment.from_settings(settings, task).initial_weights)
        torch.testing.assert_close(started(INPUTS), expected(INPUTS))


def test_start_from_rejects_freezing_a_trained_layer_at_other_values(tmp_path):
    trained = build_model(TASK, seed=5).state_dict()
    safetensors.torch.save_file({name: tensor.clone() for name, tensor in trained.items()}, tmp_path / "all")
    settings = UserSettings({"start_from": str(tmp_path / "all")})
    with pytest.raises(UserError, match="other frozen weights"):
        Experiment.from_settings(settings, TASK)

    def load_trained():
        model = RandomFeatures()
        model.load_state_dict(trained)
        return model.bfloat16()

    weights = Experiment.from_settings(settings, replace(TASK, model=load_trained)).initial_weights
    np.testing.assert_array_equal(weights[-2:], trained["head.bias"])


@pytest.mark.slow
async def test_client_exports_its_frozen_weights(tmp_path, monkeypatch):
    site = Site(tmp_path, monkeypatch)
    site.create_run(TASK)
    client = site.create_client({"ann": TensorDataset(*DATA[:4])}, TASK)
    await site.run_all_roles(client)
    export_model(site.state, tmp_path / "personal", person="ann")
    model = build_model(TASK, seed=99).eval()
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "personal"), strict=False)
    torch.testing.assert_close(model(INPUTS), client.personal_model("ann")(INPUTS))


@pytest.mark.parametrize("metadata", [{}, {"shufflefl_notes": json.dumps({"kind": "global"})}])
def test_file_of_an_earlier_release_still_loads(tmp_path, metadata):
    tensors = {"head.weight": torch.ones(2, 8), "head.bias": torch.zeros(2)}
    safetensors.torch.save_file(tensors, tmp_path / "old", {"format": "pt", "shufflefl_model": "1"} | metadata)
    torch.testing.assert_close(
        load_model(TASK, tmp_path / "old").state_dict(), build_model(TASK).state_dict() | tensors
    )


def test_large_base_keeps_only_its_random_tensors(monkeypatch):
    def build_model():
        model = RandomFeatures().bfloat16()
        model.base.weight.fill_(0.5)  # As if pretrained.
        return model

    monkeypatch.setattr(frozen, "_MAX_BASE_ELEMENTS", 10)
    base = frozen.collect_base_tensors(replace(TASK, model=build_model))
    assert base.keys() == {"order", "base.bias", "adapter.weight", "adapter.bias"}


NUMBERS = {"age": [20, 80], "cost": [0, 500]}
CATEGORIES = {"ward": ["b", "c", "d"], "outcome": ["home", "ward", "died"]}
ROWS = [["age", "cost", "ward", "outcome", "bmi"]] + [
    [age, cost, ward, outcome, 25]
    for age, cost, outcome in [(30, 10, "home"), (75, 480, "died"), ("", 200, "ward"), (41, "", "")]
    for ward in ("b", "d", "")
]


def build_mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 5), nn.Tanh(), nn.Sequential(nn.Linear(5, outputs)))


def start_from(tmp_path, target, model=None, numbers=None, categories=None, new_target=None, is_legacy=False):
    """The old task and random model, and the changed task with the model that it starts from."""
    old_task = table_task(target=target, numbers=NUMBERS, categories=CATEGORIES, model=model).plan_inputs(20_000)
    old_task = old_task.bind_table(None) if is_legacy else old_task
    old_model, generator = build_model(old_task), torch.Generator().manual_seed(0)
    for parameter in old_model.parameters():
        nn.init.normal_(parameter, generator=generator)
    path = tmp_path / "old.safetensors"
    safetensors.torch.save_file(old_model.state_dict(), path, ModelMetadata(table=old_task.table).to_header())
    task = table_task(
        target=new_target or target,
        numbers={name: bounds for name, bounds in (NUMBERS | (numbers or {})).items() if bounds is not None},
        categories=CATEGORIES | (categories or {}),
        model=model,
    )
    experiment = Experiment.from_settings(UserSettings({"start_from": str(path)}), task).with_client_count(5000)
    return old_task, old_model, task, build_global_model(experiment.task, experiment.initial_weights)


@pytest.mark.parametrize("is_legacy", [False, True])
@pytest.mark.parametrize("model", [None, build_mlp])
@pytest.mark.parametrize("target", ["outcome", "cost"])
@pytest.mark.parametrize(
    "change",
    [
        {"categories": {"outcome": ["died", "home", "ward"], "ward": ["d", "b", "c"]}},
        {"numbers": {"age": [0, 120], "cost": [-100, 2000]}},
        {"categories": {"ward": ["a", "B", "c", "d"]}},
        {"categories": {"ward": ["d", "b"]}, "numbers": {"bmi": [10, 60]}},
    ],
    ids=["order", "ranges", "added value", "removed value and added column"],
)
def test_start_from_makes_the_same_predictions(tmp_path, target, model, change, is_legacy):
    old_task, old_model, task, started = start_from(tmp_path, target, model, is_legacy=is_legacy, **change)
    rows = write_rows(tmp_path / "rows.csv", ROWS)
    expected = old_task.predict(old_model, rows)
    if task.table.classes:
        expected = expected[:, list(map(old_task.table.classes.index, task.table.classes))]
    np.testing.assert_allclose(task.predict(started, rows), expected, rtol=1e-4, atol=1e-5)


def test_start_from_gives_an_added_class_a_small_probability(tmp_path):
    classes = {"outcome": ["moved", "home", "ward", "died"]}
    old_task, old_model, task, started = start_from(tmp_path, "outcome", categories=classes)
    rows = write_rows(tmp_path / "rows.csv", ROWS)
    np.testing.assert_allclose(task.predict(started, rows)[:, 1:], old_task.predict(old_model, rows), atol=0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"numbers": {"age": None, "bmi": ()}, "is_legacy": True}, "needs one for 'bmi'"),
        ({"new_target": "ward"}, "predicts the category 'outcome', but table.target is the category 'ward'"),
        ({"numbers": {"age": None, "years": [20, 80]}}, "uses the column 'age'"),
        ({"categories": {"ward": ["b", "c", "e"]}}, "lost the value 'd' and gained 'e'"),
        (
            {"numbers": {"age": [0, 120]}, "model": lambda *sizes: nn.Linear(*sizes, bias=False)},
            "mapped by name only for",
        ),
    ],
)
def test_start_from_rejects_what_it_cannot_map(tmp_path, change, message):
    with pytest.raises(UserError, match=f"cannot start from.*{message}"):
        start_from(tmp_path, "outcome", **change)
