"""The test vectors in docs/mechanisms.md are what the code computes."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from shufflefl_mq.privacy.mechanisms.bits.biases import BIAS_SCALE, compute_bit_biases
from shufflefl_mq.privacy.mechanisms.bits.rotation import Rotation
from shufflefl_mq.privacy.mechanisms.laplace.table import MAX_VALUE, build_weight_table

SPECIFICATION = Path(__file__).parents[2] / "docs" / "mechanisms.md"
BITS, LAPLACE = map(json.loads, re.findall(r"```json\n(.*?)```", SPECIFICATION.read_text(), re.DOTALL))


def test_the_bits_vector():
    rotation = Rotation.from_seed(
        BITS["rotation_seed"], block_length=BITS["block_length"], length=BITS["padded_dimensions"]
    )
    update = np.array([BITS["update"]], np.float32)
    assert rotation.signs.tolist() == BITS["signs"]
    assert rotation.apply(update)[0] == pytest.approx(BITS["rotated"], abs=1e-6)
    biases = compute_bit_biases(update, np.array([BITS["signal"]]), BITS["clip"], rotation, BITS["max_bias"])
    assert biases[0] / BIAS_SCALE == pytest.approx(BITS["tilts"], abs=5e-5)


def test_the_laplace_vector():
    table = build_weight_table(LAPLACE["per_value_epsilon"])[:, MAX_VALUE + np.array(LAPLACE["outputs"])]
    assert table[MAX_VALUE].tolist() == LAPLACE["weights_at_0"]
    assert table[MAX_VALUE + 127].tolist() == LAPLACE["weights_at_127"]
