import json
import math
import re
from pathlib import Path

import numpy as np
import pytest

from shufflefl_mq.aggregation.model_update import UPDATE_WEIGHT, ModelUpdateDecoder, ModelUpdateEncoder, TrainingResult
from shufflefl_mq.aggregation.sketch import SKETCH_PERIOD, CountSketch
from shufflefl_mq.errors import UserError
from shufflefl_mq.privacy.mechanisms.registry import get_accountant
from shufflefl_mq.privacy.plan import create_plan
from shufflefl_mq.privacy.policy import Policy
from shufflefl_mq.protocol.messages.models import ModelScales
from shufflefl_mq.protocol.messages.payloads import count_report_bytes
from tests.privacy.builders import SEED
from tests.support.harness import RunHarness, make_small_run

DIMENSIONS, LENGTH = 50_001, 4000


def make_policy(dimensions=DIMENSIONS, **privacy):
    privacy = {"epsilon": 8, "reports": 40, "sketch_length": None} | privacy
    policy = make_small_run(dimensions, clients=300, privacy=privacy).policy
    return policy.model_copy(update={"rotation_seed": SEED})


POLICY = make_policy(sketch_length=LENGTH)


def draw_unit_rows(row_count):
    rows = np.random.default_rng(0).standard_normal((row_count, DIMENSIONS), np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def encode_updates(updates, version):
    result = TrainingResult(updates, [], np.ones(len(updates), np.float32), {})
    return ModelUpdateEncoder(POLICY, ModelScales(1.0, 1.0), version).encode(result)


def test_default_report_of_a_million_values_is_short_at_the_same_budget():
    policy, whole = make_policy(10**6), make_policy(10**6, sketch_length="off")
    assert count_report_bytes(policy) <= 4000 < 125_000 <= count_report_bytes(whole)
    assert create_plan(policy).one_dishonest_outweighs <= 25
    assert create_plan(policy).sketch_length == policy.sketch_length
    assert get_accountant(policy).get_level_budgets() == get_accountant(whole).get_level_budgets()


def test_default_length_grows_with_the_budget():
    assert make_policy(10**6, epsilon=16).sketch_length > 2 * make_policy(10**6).sketch_length


@pytest.mark.parametrize(("dimensions", "privacy"), [(7850, {}), (7850, {"sketch_length": 7850}), (64, {})])
def test_small_model_is_not_sketched(dimensions, privacy):
    assert make_policy(dimensions, **privacy).vector_length == dimensions + 85


@pytest.mark.parametrize("length", [0, 255, True, "none"])
def test_invalid_length_is_named_in_error(length):
    with pytest.raises(UserError, match=r'sketch_length: must be an integer from 256 to .*, or "off"'):
        make_policy(sketch_length=length)


@pytest.mark.parametrize(
    "change", [{"sketch_length": 1}, {"dimensions": LENGTH}, {"gauges": 0}, {"max_bias": None}], ids=str
)
def test_inconsistent_policy_is_rejected(change):
    with pytest.raises(UserError, match="sketch_length"):
        Policy.parse(POLICY.model_dump() | change, "invitation")


def test_laplace_rejects_a_length():
    with pytest.raises(UserError, match='sketch_length: only for mechanism = "bits"'):
        make_small_run(DIMENSIONS, privacy={"mechanism": "laplace", "sketch_length": LENGTH})


@pytest.mark.parametrize("version", [0, 1, 3, 8.5])
def test_sketch_preserves_norms_and_its_transpose_is_exact(version):
    updates = draw_unit_rows(3)
    updates[1], updates[2] = DIMENSIONS**-0.5, np.eye(1, DIMENSIONS, DIMENSIONS - 1)
    sketch = CountSketch(POLICY, version)
    sketches = sketch.apply(updates)
    assert np.linalg.norm(sketches, axis=1) == pytest.approx(1, abs=0.05)
    assert updates @ sketch.apply_transpose(sketches[0]) == pytest.approx(sketches @ sketches[0], abs=1e-5)


@pytest.mark.parametrize("length", [300, 16_667])
def test_sparse_product_and_loop_give_the_same_sketch(length, monkeypatch):
    updates, sketches = draw_unit_rows(3), []
    for min_blocks in (1, math.inf):
        monkeypatch.setattr("shufflefl_mq.aggregation.sketch._MIN_MATRIX_BLOCKS", min_blocks)
        sketches.append(CountSketch(make_policy(sketch_length=length), 4).apply(updates))
    assert sketches[0] == pytest.approx(sketches[1], abs=1e-6)


def test_estimates_of_many_versions_average_to_the_update():
    update, sketch_count = draw_unit_rows(1), 100
    sketches = [CountSketch(POLICY, index * SKETCH_PERIOD) for index in range(sketch_count)]
    mean = np.mean([sketch.apply_transpose(sketch.apply(update)[0]) for sketch in sketches], axis=0)
    expected_error = math.sqrt((DIMENSIONS / LENGTH - 1) / sketch_count)
    assert np.linalg.norm(mean - update[0]) == pytest.approx(expected_error, rel=0.05)


@pytest.mark.parametrize(("dimensions", "length"), [(5001, 257), (7850, 1003), (70_000, 67_001)])
def test_no_bit_of_a_sketch_depends_on_its_row_index(dimensions, length):
    updates = np.random.default_rng(0).standard_normal((23, dimensions), np.float32)
    sketch = CountSketch(make_policy(dimensions, sketch_length=length), 4)
    assert b"".join(sketch.apply(row[None]).tobytes() for row in updates) == sketch.apply(updates).tobytes()


def test_no_bit_of_a_vector_depends_on_another_client():
    updates = draw_unit_rows(40)
    updates[0], updates[1], updates[20, 7] = np.nan, 3e38, np.inf
    vectors = encode_updates(updates, 4)
    for row, vector in zip(updates, vectors, strict=True):
        assert encode_updates(row[None].copy(), 4).tobytes() == vector.tobytes()
    assert not vectors[[0, 20]].any()
    assert np.linalg.norm(vectors, axis=1).max() < 1


@pytest.mark.parametrize(("ages", "min_signal"), [([0], 0.97), ([4], 0.97), ([0, 1, 2, 3, 4], 0.9)])
def test_stale_reports_keep_their_signal(ages, min_signal):
    update, signals = draw_unit_rows(1), []
    for version in range(4, 4 + 6 * SKETCH_PERIOD):
        mean = np.mean([encode_updates(update, version - age)[0] for age in ages], axis=0)
        decoded = ModelUpdateDecoder(POLICY, version, max_staleness=4).decode(mean, 0.0)
        signals.append(decoded.update @ update[0])
    assert min_signal < np.mean(signals) < 1.03
    assert min(signals) > min_signal - 0.08


@pytest.mark.parametrize("noise_stddev", [0.0, 0.015])
def test_stated_error_includes_the_collisions(noise_stddev):
    update = draw_unit_rows(1) / 2
    mean = encode_updates(update, 2)[0]
    mean += noise_stddev * np.random.default_rng(1).standard_normal(len(mean), np.float32)
    decoded = ModelUpdateDecoder(POLICY, 2).decode(mean, noise_stddev)
    assert decoded.update_stddev == pytest.approx(np.std(decoded.update - update[0]), rel=0.02)
    assert decoded.update_stddev > 1.05 * noise_stddev / UPDATE_WEIGHT
    squared_signal = decoded.update @ decoded.update - DIMENSIONS * decoded.update_stddev**2
    assert squared_signal == pytest.approx(0.25, abs=0.1)


def test_documented_test_vector_matches():
    page = (Path(__file__).parents[2] / "docs" / "wire-format.md").read_text()
    expected = json.loads(re.search(r"the sketch begins\s+`(.*?)`", page)[1])
    sketch = CountSketch(make_policy(600, sketch_length=256), 7).apply(np.arange(600, dtype=np.float32)[None])
    assert sketch[0, :4] == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
async def test_parties_move_the_weights_against_the_sketched_update(tmp_path):
    """The cosine is about 0.7, and would be 0 with a standard error of 0.016 if the two ends disagreed."""
    privacy, optimiser = {"epsilon": 1000, "sketch_length": 1000}, {"learning_rate": 0.1}
    harness = RunHarness(tmp_path, clients=30, dimensions=4000, rounds=8, privacy=privacy, optimiser=optimiser)
    await harness.run_all_roles()
    weights, update = harness.models[-1].weights, harness.learner.train([0] * 4000, [0], [None]).updates[0]
    assert -weights @ update > 0.4 * np.linalg.norm(weights) * np.linalg.norm(update)
