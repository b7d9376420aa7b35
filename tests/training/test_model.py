import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.training.model import (
    build_global_model,
    build_personal_model,
    create_initial_weights,
    get_task_layout,
)
from shufflefl_mq.training.task import Task
from shufflefl_mq.training.trainer import Trainer


def create_two_layers():
    return nn.Sequential(nn.Linear(2, 3).requires_grad_(False), nn.Linear(3, 2))


TASK = Task(model=create_two_layers, loss=cross_entropy)


def test_every_party_builds_the_same_frozen_values_without_disturbing_the_users_generator():
    frozen = []
    for seed in (1, 2):
        before = torch.manual_seed(seed).get_state()
        frozen.append(build_global_model(TASK, create_initial_weights(TASK))[0].weight)
        assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(*frozen)


def test_a_personal_name_matches_whole_components():
    def create_model():
        return nn.ModuleDict({"head": nn.Linear(2, 2), "header": nn.Linear(2, 2)})

    layout = get_task_layout(Task(model=create_model, loss=cross_entropy, personal=["head", "header.bias"]))
    assert [spec.name for spec in layout] == ["header.weight"]


def test_a_tied_weight_is_personal_under_any_of_its_names():
    def create_model():
        layers = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        layers[1].weight = layers[0].weight
        return layers

    assert [spec.name for spec in get_task_layout(Task(model=create_model, loss=cross_entropy, personal="1"))] == [
        "0.bias"
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": create_two_layers()}, "function that builds the module"),
        ({"model": lambda: None}, "must return a torch.nn.Module"),
        ({"model": lambda: nn.LazyLinear(2)}, "weight has no shape yet"),
        ({"model": lambda: nn.Linear(2, 2, dtype=torch.complex64)}, "weight is complex"),
        ({"loss": nn.MSELoss, "metric": "f1"}, "(?s)loss must be.*metric must be"),
        ({"partition": "iid"}, "partition must be"),
        ({"defaults": "run.toml"}, "defaults must be"),
        ({"personal": ["haed"]}, "'haed' has no trainable parameter.*1.weight"),
        ({"personal": ["1"]}, "nothing to share"),
    ],
)
def test_an_invalid_task_is_rejected_with_its_cause(options, message):
    with pytest.raises(UserError, match=message):
        get_task_layout(Task(**{"model": create_two_layers, "loss": cross_entropy} | options))


def test_the_seed_changes_the_trainable_weights():
    first, again, other = (create_initial_weights(TASK, seed).tolist() for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: nn.Sequential(net)], ids=["itself", "as a part"])
def test_a_module_that_the_factory_did_not_make_is_untouched(wrap):
    net = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    before = net[0].weight.clone()
    task = Task(model=lambda: wrap(net), loss=cross_entropy)
    Trainer(task, [[(torch.ones(2), 0)]], TrainingSettings()).personalise(create_initial_weights(task), [0], [None])
    assert not build_global_model(task, create_initial_weights(task) + 1).training
    assert (torch.equal(net[0].weight, before), type(net[0]), net.training) == (True, nn.Linear, True)


def test_a_tensor_that_the_factory_wraps_is_untouched():
    table = torch.ones(2, 2)
    task = Task(model=lambda: nn.Embedding.from_pretrained(table, freeze=False), loss=cross_entropy)
    assert build_global_model(task, create_initial_weights(task) + 1).weight.sum() == 2 * table.sum() == 8


def test_a_state_of_format_1_opens():
    state = safetensors.torch.save({"1.bias": torch.ones(2)}, {"shufflefl_state": "1"})
    assert build_personal_model(TASK, state)[1].bias.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (b"", "has not trained"),
        (b"not a state", "damaged"),
        (safetensors.torch.save({"1.bias": torch.ones(2), ".format": torch.tensor(3)}), "another format"),
        (safetensors.torch.save({"1.bias": torch.ones(1)}, {"shufflefl_state": "1"}), r"1.bias \[1\] does not"),
    ],
)
def test_an_invalid_state_is_rejected_with_its_cause(state, message):
    with pytest.raises(UserError, match=message):
        build_personal_model(TASK, state)
