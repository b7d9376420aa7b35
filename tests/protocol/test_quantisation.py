import numpy as np
import pytest

from shufflefl_mq.protocol.messages.framing import MessageRejectedError
from shufflefl_mq.protocol.messages.quantisation import (
    compute_step_size,
    dequantise_weights,
    quantise_weights,
    sample_weights,
)


def draw_normal(size, scale=1.0, seed=0):
    return np.random.default_rng(seed).normal(0, scale, size).astype(np.float32)


def round_trip(weights, step_size):
    """Return the decoded weights, and the encoding's bits per value."""
    data = np.frombuffer(quantise_weights(weights, step_size), np.uint8)
    return dequantise_weights(data, len(weights)), 8 * len(data) / len(weights)


@pytest.mark.parametrize("size", [1, 255, 257, 7850, 600_000])
def test_every_weight_is_within_half_a_step_size_whatever_its_scale(size):
    weights = draw_normal(size) * np.repeat(10.0 ** (np.arange(size // 500 + 1) % 14 - 6), 500)[:size].astype("f4")
    received, bits = round_trip(weights, 1e-4)
    assert np.abs(received - weights).max() <= 0.6e-4
    assert bits <= 32


@pytest.mark.parametrize(("step", "max_bits"), [(1e-2, 8), (1e-4, 14), (1e-8, 32)])
def test_a_step_survives_however_small_it_is_beside_the_weights(step, max_bits):
    start = draw_normal(50_000, 0.05)
    weights = start + draw_normal(50_000, step, seed=1)
    received, bits = round_trip(weights, compute_step_size(sample_weights(start), weights))
    assert np.linalg.norm(received - weights) <= 0.11 * np.linalg.norm(weights - start)
    assert bits <= max_bits


def test_a_few_large_moves_do_not_coarsen_the_other_weights():
    step = draw_normal(10_000, 1e-4)
    step[::50] = 100
    assert compute_step_size(sample_weights(np.zeros_like(step)), step) < 1e-4


@pytest.mark.parametrize("step_size", [None, 0, 1e-50, np.inf, np.nan])
def test_without_a_usable_step_size_the_floats_are_sent(step_size):
    assert bytes(quantise_weights(draw_normal(1000), step_size)) == draw_normal(1000).tobytes()


def test_a_block_that_is_not_finite_keeps_its_floats():
    weights = draw_normal(2048)
    weights[[3, 300, 600, 601]] = np.nan, np.inf, 3e38, -3e38
    received, bits = round_trip(weights, 0.1)
    assert received[:768].tobytes() == weights[:768].tobytes()
    assert bits < 20


def test_data_of_another_length_or_an_impossible_width_is_rejected():
    data = bytes(quantise_weights(draw_normal(256), 0.1))
    for invalid_data in (b"", data[:-1], data + b"\0", data[:8] + b"\x21" + bytes(33 * 32)):
        with pytest.raises(MessageRejectedError):
            dequantise_weights(np.frombuffer(invalid_data, np.uint8), 256)
