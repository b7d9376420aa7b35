import pytest

from shufflefl_mq.verification.loadtest.scenario import Scenario


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, None), ({"no_sketch": True}, "off"), ({"no_sketch": True, "mechanism": "laplace"}, None)],
)
def test_no_sketch_turns_off_the_sketch_where_the_mechanism_has_one(options, expected):
    assert Scenario(**options).create_run_file().privacy.sketch_length == expected
