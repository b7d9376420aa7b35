"""Print the pip requirements of a shuffler or co-shuffler host. Imports only the standard library."""

import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
# Only a party that builds, trains or scores a model imports these.
TRAINING_LIBRARIES = ("torch", "scikit-learn", "narwhals", "cloudpickle", "joblib", "threadpoolctl")

for requirement in PROJECT["dependencies"] + PROJECT["optional-dependencies"]["metrics"]:
    if requirement.partition(">=")[0] not in TRAINING_LIBRARIES:
        print(requirement)
