import numpy as np
import pytest

from shufflefl_mq.aggregation.model_update import TrainingResult
from shufflefl_mq.simulation.update_monitor import UpdateMonitor
from shufflefl_mq.verification.loadtest.synthetic import SyntheticLearner
from tests.support.harness import make_small_run


@pytest.mark.parametrize(("mechanism", "clipped", "norm"), [("bits", 1, 1), ("laplace", 0.25, 0.5)])
def test_updates_are_measured_with_the_mechanism_s_clipping(mechanism, clipped, norm):
    run = make_small_run(64, privacy={"mechanism": mechanism, "clip": 0.5})
    learner = SyntheticLearner(run)
    learner.train = lambda *_: TrainingResult(np.tile(np.float32([3, 0, 0, 0]), (2, 16)), [b"", b""], np.ones(2), {})
    monitor = UpdateMonitor(learner, run.policy)
    monitor.begin_round(0.5)
    monitor.train(np.zeros(64, np.float32), [0, 1], [None, None])
    assert (monitor.clipped_count / monitor.update_count, monitor.mean_norm) == pytest.approx((clipped, norm))
