from functools import partial

from shufflefl_mq.training.trainer import Trainer
from shufflefl_mq.verification.audit import crafted_model


def test_crafted_weights_change_no_other_report():
    result = crafted_model.run_crafted_model_attack()
    assert (result.passed, result.changed_report_count, result.shift_clip_norms) == (True, 0, 0)


def test_attack_detects_stacking_by_size(monkeypatch):
    monkeypatch.setattr(crafted_model, "Trainer", partial(Trainer, isolates_clients=False))
    result = crafted_model.run_crafted_model_attack()
    assert not result.passed
    assert result.changed_report_count > 0
