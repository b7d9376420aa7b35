"""The examples, run as a user runs them.

A fixture seeds the partition, the rotation and the noise, so each test is deterministic. Each `min_score` is well
below the typical score for any seed, so a change to the random streams should still pass.
"""

import re
import runpy
import secrets
from functools import partial
from pathlib import Path

import pytest

from shufflefl_mq import simulate
from shufflefl_mq.privacy.random.generator import SecureRandom

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def fix_random_seeds(monkeypatch):
    original_init = SecureRandom.__init__
    monkeypatch.setattr(SecureRandom, "__init__", lambda rng: original_init(rng, bytes(range(32))))
    monkeypatch.setattr(secrets, "token_hex", lambda size: bytes(range(size)).hex())
    monkeypatch.setattr(secrets, "randbits", lambda bits: 0)


@pytest.mark.parametrize(
    ("name", "min_score", "overrides"),
    [
        ("own_model", 0.85, {}),
        ("tabular", 0.3, {}),
        ("small_cnn", 0.82, {}),
        # With 40,970 weights, rounds dominate the time. The example does not print the local-only baseline.
        ("pretrained_head", 0.9, {"rounds": 10, "config": {"training": {"alone_steps": 0}}}),
    ],
)
def test_the_example_learns(name, min_score, overrides, capsys, monkeypatch):
    monkeypatch.setattr("shufflefl_mq.simulate", partial(simulate, **overrides))
    result = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")["result"]
    assert result.global_accuracy > min_score
    assert re.match(r"global (R2 )?\d", capsys.readouterr().out)


def test_lora_on_a_hugging_face_model_beats_the_majority_class():
    example = runpy.run_path(str(EXAMPLES / "lora_text.py"))
    # No fine-tuning, since every pass runs the whole encoder.
    result = simulate(example["task"], epsilon=8, config={"training": {"final_steps": 0}})
    positive_fraction = sum(row["labels"] for row in example["rows"]) / len(example["rows"])
    assert result.global_accuracy > max(positive_fraction, 1 - positive_fraction) + 0.05
    assert result.advice is None  # It is set if a constant predictor scores as well on the test set.
