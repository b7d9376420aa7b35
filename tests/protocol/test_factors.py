"""The preconditioner's factors on the wire, against the dense formula of docs/wire-format.md."""

import numpy as np
import pytest
from scipy.linalg import fractional_matrix_power

from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.layout import TensorSpec
from shufflefl_mq.protocol.messages.factors import apply_preconditioner
from shufflefl_mq.protocol.messages.framing import MessageRejectedError
from shufflefl_mq.protocol.messages.models import GlobalModel, ModelHeader, ModelScales, sign_model, verify_model_chunk
from tests.support.harness import make_small_run

# Three layers: a convolution with its bias, a vector, and a scalar.
SHAPES = (2, 1, 3), (2,), (0,), (2,), ()
LAYOUT = tuple(TensorSpec(name=str(index), shape=shape) for index, shape in enumerate(SHAPES))
FACTOR = np.array([[3, 0, 0, 4], [0, 1, -1, 0]], "<f4")
ENCODED = bytes([2, 0, 1]) + FACTOR.tobytes() + np.array([3**0.5], "<f4").tobytes()


def transmit_factors(encoded):
    analyzer = Identity()
    run = make_small_run(11, analyzer=analyzer).model_copy(update={"layout": LAYOUT})
    model = GlobalModel(ModelHeader(0, 0, False), np.zeros(11, np.float32), ModelScales(1.0, 1.0, encoded))
    (message,) = sign_model(model, run, analyzer)
    return verify_model_chunk(message, run).scales.factors


def test_a_client_applies_the_inverse_square_root_to_each_layer():
    update = np.arange(1, 12, dtype=np.float32)
    matrix = np.c_[update[:6].reshape(2, 3), update[6:8]] @ fractional_matrix_power(np.eye(4) + FACTOR.T @ FACTOR, -0.5)
    expected = [*matrix[:, :3].flat, *matrix[:, 3], 9, 10, 11 / 2]
    assert apply_preconditioner(LAYOUT, transmit_factors(ENCODED), update, 0.5) == pytest.approx(expected, abs=1e-5)


def test_no_bit_of_a_result_depends_on_another_client():
    updates = np.random.default_rng(0).normal(size=(9, 11)).astype(np.float32)
    updates[4] = np.inf
    separate = [apply_preconditioner(LAYOUT, ENCODED, update[None], 0.5) for update in updates]
    np.testing.assert_array_equal(apply_preconditioner(LAYOUT, ENCODED, updates, 0.5), np.vstack(separate))


@pytest.mark.parametrize(
    "encoded",
    [
        ENCODED[:2],
        ENCODED[:-1],
        ENCODED[:-4],
        ENCODED + bytes(4),
        ENCODED[:-4] + np.float32("nan").tobytes(),
        bytes([0, 0, 5]) + bytes(20),
    ],
    ids=["missing rank", "partial value", "missing value", "extra value", "NaN", "rank 5"],
)
def test_a_model_with_invalid_factors_is_rejected(encoded):
    with pytest.raises(MessageRejectedError, match="malformed"):
        transmit_factors(encoded)
