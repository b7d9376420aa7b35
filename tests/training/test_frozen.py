import pytest
import torch
from torch import nn

from shufflefl_mq.errors import UserError
from shufflefl_mq.training.frozen import compute_frozen_sketch, validate_frozen_weights
from shufflefl_mq.training.task import Task


def create_task(change=lambda body: None, features=None):
    def create_model():
        body = nn.Sequential(*(nn.Linear(40, 40) for _ in range(30)), nn.BatchNorm1d(40)).requires_grad_(False)
        head = nn.Linear(40, 2)
        change(body)
        return nn.Sequential(body, head)

    return Task(model=create_model, loss=nn.CrossEntropyLoss(), features=features)


def add_noise(scale):
    return lambda body: [p.mul_(1 + scale * torch.randn_like(p)) for p in body.parameters()]


@pytest.mark.parametrize("change", [add_noise(1e-6), lambda body: body.to(torch.bfloat16), lambda body: body.half()])
def test_rounded_weights_are_accepted(change):
    validate_frozen_weights(create_task(change), compute_frozen_sketch(create_task()))


@pytest.mark.parametrize(
    "change",
    [
        add_noise(0.02),
        lambda body: body[7].reset_parameters(),
        lambda body: body[7].weight.mul_(1.5),
        lambda body: body[7].weight.copy_(body[7].weight.flip(0)),
        lambda body: body[-1].running_var.fill_(4),
    ],
)
def test_other_weights_of_the_same_shapes_are_rejected(change):
    with pytest.raises(UserError, match="frozen weights are not the run's"):
        validate_frozen_weights(create_task(change), compute_frozen_sketch(create_task()))


def test_a_features_module_is_validated():
    original, other = nn.Linear(8, 40), nn.Linear(8, 40)
    validate_frozen_weights(
        create_task(features=original), sketch := compute_frozen_sketch(create_task(features=original))
    )
    with pytest.raises(UserError):
        validate_frozen_weights(create_task(features=other), sketch)


def test_a_model_with_nothing_frozen_has_no_sketch():
    assert compute_frozen_sketch(Task(model=lambda: nn.Linear(2, 2), loss=nn.MSELoss())) is None
