import gzip

import numpy as np
import pytest
import torch

from shufflefl_mq import simulate
from shufflefl_mq.errors import UserError
from shufflefl_mq.tasks.builtin.fashion_mnist import read_idx
from shufflefl_mq.tasks.loader import load_task

TASKS = ["fashion-mnist", "fashion-mnist-pixels"]


def encode_idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype("u1").tobytes()


def make_stripes(count):
    """Noisy stripes: across for class 0 and down for class 1."""
    labels = np.arange(count) % 2
    across = np.repeat(np.arange(28) // 2 % 2, 28).reshape(28, 28)
    noise = np.random.default_rng(count).integers(100, size=(count, 28, 28))
    return 150 * np.stack([across, across.T])[labels] + noise, labels


@pytest.fixture
def data_directory(tmp_path):
    for split, count in ("train", 400), ("t10k", 40):
        images, labels = make_stripes(count)
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(encode_idx(images), 1))
        (tmp_path / f"{split}-labels-idx1-ubyte").write_bytes(encode_idx(labels))
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_task_learns_from_idx_files(data_directory, name):
    # The noise on a class's score is under a tenth of the margin, so a false alarm has negligible probability.
    config = {"training": {"alone_steps": 0, "final_steps": 1}}
    result = simulate(
        load_task(name, data_directory=data_directory), clients=100, rounds=4, epsilon=30, config=config, seed=0
    )
    assert result.global_accuracy == 1


@pytest.mark.parametrize("name", TASKS)
def test_an_images_features_do_not_depend_on_other_images(name):
    features, images = load_task(name).features, torch.from_numpy(make_stripes(5)[0]).byte()
    images[4] = 0
    batched = features(images)
    torch.testing.assert_close(batched, torch.cat([features(image[None]) for image in images]), atol=1e-3, rtol=0)
    assert not batched[4].any()


def test_a_missing_file_comes_with_the_install_command(tmp_path):
    with pytest.raises(UserError, match="apt-get install dataset-fashion-mnist"):
        load_task("fashion-mnist", data_directory=tmp_path).data()


@pytest.mark.parametrize("labels", [np.zeros(399), np.full(400, 10)])
def test_invalid_labels_are_rejected(data_directory, labels):
    (data_directory / "train-labels-idx1-ubyte").write_bytes(encode_idx(labels))
    with pytest.raises(UserError, match="each with a label from 0 to 9"):
        load_task("fashion-mnist", data_directory=data_directory).data()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an IDX file"),
        (b"<html>Not found</html>", "not an IDX file"),
        (encode_idx(np.ones((3, 3)))[:-1], "20 bytes, not 21"),
        (encode_idx(np.ones((3, 3)))[:6], "damaged"),
        (gzip.compress(encode_idx(np.ones(9)), mtime=0)[:-5], "cannot read"),
    ],
    ids=["empty", "web page", "short body", "short header", "short archive"],
)
def test_a_damaged_idx_file_is_named(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_idx(tmp_path / "file")
