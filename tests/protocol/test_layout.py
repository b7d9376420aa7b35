import numpy as np
import pytest

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.layout import (
    TensorSpec,
    count_parameters,
    flatten_weights,
    unflatten_weights,
    validate_layout,
)

LAYOUT = (TensorSpec(name="weight", shape=(2, 3)), TensorSpec(name="scale", shape=()))


def test_unflatten_then_flatten_gives_the_same_weights():
    weights = np.arange(count_parameters(LAYOUT), dtype=np.float32)
    tensors = unflatten_weights(LAYOUT, weights)
    assert tensors["weight"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert tensors["scale"] == 6
    assert flatten_weights(LAYOUT, {**tensors, "extra": np.ones(4)}).tolist() == weights.tolist()


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"weight": np.ones((2, 3))}, r"scale \[\] is missing"),
        ({"weight": np.ones((3, 2))}, r"weight has shape \[3, 2\], but the run needs \[2, 3\]"),
        ({"weight": np.full((2, 3), np.nan)}, "weight holds NaN"),
    ],
)
def test_flatten_names_the_first_tensor_that_is_invalid(tensors, message):
    with pytest.raises(UserError, match=message):
        flatten_weights(LAYOUT, tensors)


def test_weights_of_another_size_are_rejected():
    with pytest.raises(UserError, match="7 shared values, but the weights have 8"):
        unflatten_weights(LAYOUT, np.zeros(8, np.float32))


@pytest.mark.parametrize(
    ("actual", "message"),
    [
        ((TensorSpec(name="weight", shape=(3, 2)), LAYOUT[1]), r"weight \[3, 2\] where .* weight \[2, 3\]"),
        (LAYOUT[:1], r"no more tensors where the run has scale"),
        ((*LAYOUT, TensorSpec(name="bias", shape=(2,))), r"bias \[2\] where the run has no more"),
    ],
)
def test_a_model_of_other_shapes_is_rejected_by_name(actual, message):
    validate_layout(LAYOUT, LAYOUT)
    with pytest.raises(UserError, match=message):
        validate_layout(LAYOUT, actual)
