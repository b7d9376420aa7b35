import math
import tomllib

import numpy as np
import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

from shufflefl_mq.errors import UserError
from shufflefl_mq.privacy.calibration import create_policy
from shufflefl_mq.privacy.policy import Policy, PrivacySettings
from tests.privacy.builders import make_mechanism

LAPLACE = {"mechanism": "laplace"}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        *(
            ({"epsilon": value}, "epsilon: must be one to three increasing numbers, each from 0.05 to")
            for value in (0, -1, math.nan, math.inf, True, "4", [], [1, 2, 3, 4], [1, True], 10**400)
        ),
        ({"epsilon": [4.0, 2.0]}, r"levels must increase, but B \(2.0\) is not above A \(4.0\)"),
        ({"epsilon": [1, 2, 2]}, "levels must increase, but C"),
        ({"delta": 1}, "delta: must be a number from 1e-12 to 0.01"),
        ({"clip": 0}, "clip: must be a number from"),
        ({"reports": 2.5}, "reports: must be an integer from 1 to 100,000"),
        ({"sample": True}, "sample: must be an integer"),
        ({"colluding": -1}, 'colluding: must be an integer from 0 to 1,000,000,000, or "all"$'),
        ({"clip": True}, "clip: must be a number from"),
        ({"cover": "3"}, "cover: must be an integer from 0 to 999,999, without quotes"),
        ({"epsilom": 1}, "did you mean epsilon"),
        ({"mechanism": ["bits"]}, "mechanism: must be 'bits' or 'laplace'"),
        (LAPLACE | {"epsilon": 4}, 'epsilon: only for mechanism = "bits".*per_value_epsilon'),
        ({"top_share": 0.5}, 'top_share: only for mechanism = "laplace"'),
        ({"per_value_epsilon": 1, "fill": 0}, 'per_value_epsilon, fill: only for mechanism = "laplace"'),
        (LAPLACE | {"top_b": 3, "top_share": 0.5}, "give one or the other"),
        (LAPLACE | {"fill": 0.5}, "fill: has no effect"),
    ],
)
def test_a_validation_error_names_the_key_and_what_is_allowed(values, message):
    with pytest.raises(UserError, match=message):
        PrivacySettings.parse(values, "run.toml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cohort": 0}, "cohort: must be an integer from 1 to 1,000,000"),
        ({"cohort": 10**12}, "cohort: must be an integer from 1 to 1,000,000"),
        ({"dimensions": 0}, "dimensions: must be"),
        ({"cover": 999_999}, "cover: a batch holds at most 1,000,000 rows"),
        ({"cohort": 1, "epsilon": 0.05, "delta": 1e-9}, "epsilon: no signal is weak enough"),
        ({"sample": 21}, "sample: must be from 1 to 20"),
        (LAPLACE | {"top_b": 65}, "top_b: must be from 1 to 64"),
        ({"dimensions": 10**8, "cohort": 1000, "batch_form": "rows"}, "batch_form: .* 2 GiB"),
        (LAPLACE | {"dimensions": 10**8, "cohort": 1000, "sample": 10}, "2 GiB; remove sample"),
        ({"dimensions": 10**8, "epsilon": 1e6, "reports": 10**5, "release_epsilon": 0.05}, "release_epsilon"),
    ],
)
def test_a_run_that_cannot_work_is_rejected_at_the_start(arguments, message):
    with pytest.raises(UserError, match=message):
        make_mechanism(**arguments)


@pytest.mark.parametrize(
    "change",
    [
        {"padded_dimensions": 10**9},
        {"padded_dimensions": 8, "block_length": 8},
        {"block_length": 12},
        {"rotation_seed": "xyz"},
        {"rotation_seed": None},
        {"epsilon": None},
        {"signal": 5.0},
        {"reports": 10**30},
    ],
)
def test_an_invitation_with_a_bad_policy_is_rejected(change):
    with pytest.raises(UserError, match=next(iter(change))):
        Policy.parse(make_mechanism().policy.model_dump() | change, "invitation")


@pytest.mark.parametrize("options", [{}, LAPLACE | {"top_share": 0.25, "fill": -0.5, "release_epsilon": 9}])
def test_settings_and_policy_survive_toml(options):
    for value in (PrivacySettings(**options), make_mechanism(sample=5, **options).policy):
        text = tomli_w.dumps(value.model_dump(mode="json", exclude_none=True))
        assert type(value).parse(tomllib.loads(text), "file") == value


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.one_of(st.integers(1, 20_000), st.integers(1, 200_000_000)), st.sampled_from([2, 100, 1000]))
@pytest.mark.slow
def test_a_row_is_within_five_percent_of_a_bit_per_value_unless_its_signal_needs_padding(dimensions, cohort):
    mechanism = make_mechanism(dimensions=dimensions, cohort=cohort, reports=40)
    needed = max(dimensions, (16 * mechanism.get_level_budgets()[-1].signal_norm) ** 2)
    assert needed / 8 * (1 - 1e-9) <= mechanism.policy.row_bytes <= needed / 8 * 1.05 + 1


def test_numpy_scalars_are_accepted():
    privacy = PrivacySettings(cover=np.int64(3), colluding=np.int32(2), clip=np.float32(0.5))
    assert privacy.model_dump_json() == PrivacySettings(cover=3, colluding=2, clip=0.5).model_dump_json()


def test_each_run_gets_a_new_rotation():
    first, second = (create_policy(PrivacySettings(), dimensions=9, cohort=5, reports=1) for _ in range(2))
    assert first.rotation_seed != second.rotation_seed
    assert first.level_names == ("A", "B", "C")
