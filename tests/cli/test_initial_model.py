"""`init` stores the frozen weights, which are never transmitted and which `export` needs."""

from pathlib import Path

from safetensors.numpy import load_file

from shufflefl_mq.storage.model_files import INITIAL_MODEL_FILE, read_model_metadata
from tests.cli.test_preflight_checks import initialise_run


def test_first_model_holds_the_frozen_weights_and_their_sketch(shufflefl):
    initialise_run(shufflefl, "clients = 2\n[pacing]\nround_seconds = 1")
    path = Path("analyzer", INITIAL_MODEL_FILE)
    assert path.name == "first-model.safetensors"
    assert load_file(path).keys() == {"0.weight", "0.bias", "1.weight", "1.bias"}
    assert read_model_metadata(path).frozen is not None
