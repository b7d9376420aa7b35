"""The adaptive optimiser behind the real roles."""

import numpy as np
import pytest
from typer.testing import CliRunner

from shufflefl_mq.cli.main import app
from shufflefl_mq.monitoring.html_report.page import write_report
from shufflefl_mq.monitoring.prometheus import _StatusCollector
from shufflefl_mq.monitoring.status import get_status
from tests.support.harness import RunHarness

pytestmark = pytest.mark.slow


async def test_published_scales_survive_a_restart_and_statistics_are_shown(tmp_path):
    """The synthetic update's norm is about 8, and its loss stays 1. Each bound is over 5 standard deviations away."""
    harness = RunHarness(tmp_path, clients=40, rounds=8, privacy={"epsilon": 1000})
    async with harness.run_in_background(harness.run_clients, harness.run_shufflers, harness.run_analyzer):
        await harness.wait_until(lambda status: status.round >= 3)
    await harness.run_all_roles()

    scales = {}
    for model in harness.models:
        assert scales.setdefault(model.header.version, model.scales) == model.scales
    assert scales[0].loss_scale == 0
    assert scales[8].loss_scale == pytest.approx(1, rel=0.5)
    assert 2 < scales[8].clip_norm < 32
    assert np.any(harness.models[-1].weights)

    status = get_status(tmp_path / "analyzer", query_broker=False)
    assert status.gauges.clip == scales[7].clip_norm
    metrics = {
        family.name: family.samples[0].value
        for family in _StatusCollector(tmp_path / "analyzer").collect()
        if family.samples
    }
    assert metrics["shufflefl_loss_removed_noise"] == status.gauges.loss_removed_noise > 0
    fraction_text = f"{status.gauges.clipped_share:.0%} ± {status.gauges.clipped_share_noise:.0%}"
    assert fraction_text in CliRunner().invoke(app, ["status", "--dir", str(tmp_path / "analyzer")]).stdout
    write_report(tmp_path, tmp_path / "page.html")
    assert f"± {status.gauges.loss_removed_noise:.0%}</b>" in (tmp_path / "page.html").read_text()


async def test_laplace_has_no_statistics_and_a_fixed_clip_norm(tmp_path):
    harness = RunHarness(tmp_path, privacy={"mechanism": "laplace"})
    await harness.run_all_roles()
    assert (harness.run.policy.row_bytes, {model.scales.clip_norm for model in harness.models}) == (64, {0.01})
    assert get_status(tmp_path / "analyzer", query_broker=False).gauges is None
