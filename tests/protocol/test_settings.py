import subprocess
import sys

import pytest

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.settings import OptimiserSettings, TrainingSettings


@pytest.mark.parametrize(
    ("table", "values", "message"),
    [
        (TrainingSettings, {"inner_steps": 0}, "inner_steps: must be an integer from 1 to 10,000"),
        (TrainingSettings, {"lam": float("nan")}, "lam: must be a finite number"),
        (TrainingSettings, {"lam": 15}, r"local_learning_rate \* lam must be at most 2"),
        (TrainingSettings, {"warmstart": 1}, "did you mean warm_start"),
        (OptimiserSettings, {"name": "sgd"}, "'momentum' or 'adam'"),
        (OptimiserSettings, {"momentum": 1}, "momentum: must be less than 1"),
    ],
)
def test_a_bad_setting_is_named(table, values, message):
    with pytest.raises(UserError, match=message):
        table.parse(values, "run.toml")


@pytest.mark.slow
def test_no_party_imports_torch():
    script = """
import importlib, pkgutil, sys
import shufflefl_mq.parties as parties
for module in pkgutil.walk_packages(parties.__path__, "shufflefl_mq.parties."):
    importlib.import_module(module.name)
print("shufflefl_mq.parties.analyzer.service" in sys.modules, "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True False\n"
