import subprocess
import sys

import mpmath
import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy.stats import chisquare

from shufflefl_mq.privacy.random.discrete_gaussian import sample_discrete_gaussian
from shufflefl_mq.privacy.random.generator import SecureRandom

FALSE_ALARM = 1e-6


def test_words_are_one_unbroken_aes_keystream():
    key, sizes = bytes(range(32)), (5, 0, 200_001, 16)
    rng = SecureRandom(key)
    drawn = b"".join(rng.draw_words(np.uint8, size).tobytes() for size in sizes)
    assert drawn == Cipher(algorithms.AES(key), modes.CTR((2).to_bytes(16))).encryptor().update(bytes(sum(sizes)))


def test_the_key_is_replaced_before_its_counter_runs_out(monkeypatch):
    monkeypatch.setattr("shufflefl_mq.privacy.random.generator._MAX_BYTES_PER_KEY", 100)
    first, second = (
        [rng.draw_words(np.uint8, 64).tobytes() for _ in range(3)] for rng in map(SecureRandom, [bytes(32)] * 2)
    )
    assert [one == other for one, other in zip(first, second, strict=True)] == [True, True, False]


@pytest.mark.slow
def test_seeds_and_forks_do_not_repeat_the_noise():
    script = """
import os, random, numpy
from shufflefl_mq.privacy.random.generator import SecureRandom
random.seed(42), numpy.random.seed(42)
rng = SecureRandom()
child = os.fork()
os.write(1, rng.draw_words(numpy.uint8, 16).tobytes().hex().encode() + b" ")
if child:
    os.waitpid(child, 0)
"""
    outputs = [subprocess.check_output([sys.executable, "-c", script]).split() for _ in range(2)]
    assert len({*outputs[0], *outputs[1]}) == 4


class EveryWordOnce(SecureRandom):
    """Gives all 16-bit words in order, and zeros after that."""

    def __init__(self):
        self.is_first = True

    def draw_words(self, dtype, *shape):
        words = np.arange(2**16, dtype=dtype).reshape(shape) if self.is_first else np.zeros(shape, dtype)
        self.is_first = False
        return words


@pytest.mark.parametrize("bound", [2, 3, 1000, 2048])
def test_every_number_below_a_bound_has_the_same_number_of_words(bound):
    counts = np.bincount(EveryWordOnce().draw_below(np.array([bound]), 2**16)[0])
    assert len(counts) == bound
    assert set(counts[1:]) == {65535 // bound}  # The words that were drawn again all became 0.


@pytest.mark.parametrize("bounds", [[1, 7, 1999], [5, 3000]])
def test_each_row_is_uniform_below_its_bound(bounds, rng):
    for bound, draws in zip(bounds, rng.draw_below(np.array(bounds), 200_000), strict=True):
        assert draws.max() == bound - 1
        assert bound == 1 or chisquare(np.bincount(draws)).pvalue > FALSE_ALARM


def compute_fit_p_value(noise, sigma):
    edge = int(3.5 * sigma) or 1
    support = np.arange(-50 * edge, 50 * edge + 1)
    expected = np.bincount(support.clip(-edge, edge) + edge, np.exp(-0.5 * (support / sigma) ** 2))
    observed = np.bincount(noise.astype(int).clip(-edge, edge) + edge)
    return chisquare(observed, expected / expected.sum() * len(noise)).pvalue


@pytest.mark.parametrize("sigma", [0.3, 1.0, 2.5, 40.0])
def test_discrete_gaussian_has_its_distribution(sigma, rng):
    noise = sample_discrete_gaussian(sigma, 300_000, rng)
    assert np.array_equal(noise, np.round(noise))
    assert compute_fit_p_value(noise, sigma) > FALSE_ALARM


def test_a_rounded_gaussian_is_told_apart():
    assert compute_fit_p_value(np.random.default_rng(0).normal(size=300_000).round(), 1.0) < FALSE_ALARM


class Scripted(SecureRandom):
    """Gives the listed words, one for each call."""

    def __init__(self, *words):
        self.remaining_words = list(words)

    def draw_words(self, dtype, *shape):
        return np.full(shape, self.remaining_words.pop(0), dtype)


def make_boundary_words(exponent, first_bits, side):
    """A uniform number that is within 2^-70 of exp(-exponent), on that side: its first bits, and a word more."""
    return divmod(int(mpmath.exp(-exponent) * 2 ** (first_bits + 64)) + side * 2**10, 2**64)


@pytest.mark.parametrize(("sigma", "edge"), [(0.3, 1), (40.0, 57), (1e11, 123_456_789_012)])
@pytest.mark.parametrize("side", [-1, 1])
def test_a_magnitude_is_exact_at_the_edge_between_two_integers(sigma, edge, side):
    with mpmath.workdps(80):
        start, next_word = make_boundary_words(mpmath.mpf(edge) / (int(sigma) + 1), 53, side)
    rng = Scripted(start << 11, next_word, 0, 0)
    assert sample_discrete_gaussian(sigma, 1, rng).tolist() == [edge - (side > 0)]


@pytest.mark.parametrize(("sigma", "magnitude"), [(0.3, 1), (40.0, 57), (40.0, 330)])
@pytest.mark.parametrize("side", [-1, 1])
def test_acceptance_is_exact_at_its_edge(sigma, magnitude, side):
    scale = int(sigma) + 1
    with mpmath.workdps(80):
        variance = mpmath.mpf(sigma) ** 2
        proposal = int(mpmath.exp(-mpmath.mpf(magnitude + 0.5) / scale) * 2**64)
        acceptance = make_boundary_words((magnitude - variance / scale) ** 2 / (2 * variance), 32, side)
    accepted_zero = (2**64 - 2**40, 0, 0)
    rng = Scripted(proposal, -1, *acceptance, *accepted_zero)
    assert sample_discrete_gaussian(sigma, 1, rng).tolist() == [-magnitude if side < 0 else 0]


def test_the_noise_has_no_last_value():
    # The first uniform number is 2^-60, whose -log is 41.6. The second is 2^-1313, small enough to accept it.
    rng = Scripted(0, 2**57, 0, 0, *[0] * 20, 2**63)
    assert sample_discrete_gaussian(0.99, 1, rng).tolist() == [41]
