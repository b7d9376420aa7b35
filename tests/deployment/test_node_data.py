"""Which data the local broker boots on."""

import re

import pytest

from shufflefl_mq.deployment.broker.installation import get_rabbitmq_series
from shufflefl_mq.deployment.broker.node_data import discard_incompatible_data

# Excerpts of the feature flags file of each major version.
FLAGS_3, FLAGS_4 = "[quorum_queue,stream_queue].", "[quorum_queue,'rabbitmq_4.0.0','rabbitmq_4.1.0']."


def test_series_of_installed_rabbitmq_is_detected():
    assert re.fullmatch(r"[34]\.\d+", get_rabbitmq_series())


@pytest.mark.parametrize(
    ("old_series", "flags", "new_series", "is_kept"),
    [
        ("3.10", FLAGS_3, "3.10", True),
        ("3.10", FLAGS_3, "3.13", False),
        ("3.10", FLAGS_3, "4.2", False),
        ("4.2", FLAGS_4, "3.10", False),
        (None, FLAGS_3, "3.10", True),
        (None, FLAGS_4, "4.2", True),
        (None, FLAGS_3, "4.2", False),
        (None, FLAGS_4, "3.10", False),
    ],
)
def test_data_is_kept_only_for_same_series(tmp_path, old_series, flags, new_series, is_kept):
    (data_directory := tmp_path / "data").mkdir()
    if old_series:
        discard_incompatible_data(data_directory, old_series)
    (flags_path := data_directory / "shufflefl@localhost-feature_flags").write_text(flags)
    discard_incompatible_data(data_directory, new_series)
    assert flags_path.exists() == is_kept
    assert list(tmp_path.iterdir()) == [data_directory]

    flags_path.write_text(flags)
    discard_incompatible_data(data_directory, new_series)
    assert flags_path.exists()
