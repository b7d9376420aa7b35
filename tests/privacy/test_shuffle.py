import math
from itertools import combinations

import numpy as np
import pytest
from scipy.stats import chisquare, hypergeom

from shufflefl_mq.privacy.mechanisms.batch import DUMMY_LEVEL
from shufflefl_mq.privacy.mechanisms.bits.columns import sample_permuted_rows, subsample_counts
from shufflefl_mq.privacy.mechanisms.laplace.columns import permute_in_place, subsample_sums
from shufflefl_mq.privacy.random.generator import SecureRandom
from tests.privacy.builders import make_mechanism, randomise_rows, unpack_batch, unpack_values

FALSE_ALARM = 1e-6
COLUMNS = 80_000
COLUMN = {"bits": [1, 1, 0, 0, 0], "laplace": [0, 1, 2, 254]}
ARRANGEMENTS = {"bits": 10, "laplace": 24}
both_mechanisms = pytest.mark.parametrize("name", ["bits", "laplace"])


def compute_uniformity_p_value(matrix, arrangements):
    """Return the minimum p-value for: each arrangement of a column is equally likely, and so is each pair of them."""
    _, codes = np.unique(256 ** np.arange(len(matrix)) @ matrix, return_inverse=True)
    half = len(codes) // 2
    pairs = [codes[0 : 2 * half : 2] * arrangements + codes[1 : 2 * half : 2]]
    pairs += [codes[:half] * arrangements + codes[half : 2 * half]]
    histograms = [np.bincount(codes, minlength=arrangements)]
    histograms += [np.bincount(pair, minlength=arrangements**2) for pair in pairs]
    return min(chisquare(histogram).pvalue for histogram in histograms)


@both_mechanisms
def test_each_columns_permutation_is_uniform_and_independent_of_the_others(name, rng):
    mechanism = make_mechanism(mechanism=name, dimensions=COLUMNS, cohort=len(COLUMN[name]))
    values = np.tile(np.array(COLUMN[name], np.uint8)[:, None], mechanism.policy.row_length)
    rows = np.packbits(values, axis=1) if name == "bits" else values
    matrix = unpack_batch(mechanism, mechanism.shuffle([rows], [0] * len(rows), rng))
    assert compute_uniformity_p_value(matrix, ARRANGEMENTS[name]) > FALSE_ALARM / 3


def test_the_check_catches_shared_and_biased_permutations():
    generator, values = np.random.default_rng(0), np.tile(np.arange(4)[:, None], COLUMNS)
    good = generator.permuted(values, axis=0)
    assert compute_uniformity_p_value(good, 24) > FALSE_ALARM / 3
    shared_by_neighbours = np.repeat(good[:, ::2], 2, axis=1)
    unbroken_ties = np.argsort(generator.integers(0, 16, values.shape), axis=0, kind="stable")
    for broken in (generator.permutation(values), shared_by_neighbours, unbroken_ties):
        assert compute_uniformity_p_value(broken, 24) < FALSE_ALARM / 3


class FewKeys(SecureRandom):
    """Makes equal sort keys common."""

    def draw_words(self, dtype, *shape):
        return super().draw_words(dtype, *shape) & dtype(0xFFF)


def test_equal_sort_keys_do_not_bias_a_permutation():
    columns = np.tile(np.arange(4, dtype=np.uint8), (COLUMNS, 1))
    permute_in_place(columns, FewKeys(bytes(32)))
    assert compute_uniformity_p_value(columns.T, 24) > FALSE_ALARM / 3


@pytest.mark.parametrize("cohort", [300, 2100])
def test_a_single_value_lands_anywhere_in_a_tall_column(cohort, rng):
    bits = np.unpackbits(sample_permuted_rows(np.ones(8000, np.uint16), cohort, rng), axis=1).T
    columns = np.tile(np.eye(1, cohort, dtype=np.uint8), (2000, 1))
    permute_in_place(columns, rng)
    for permuted in (bits, columns):
        assert set(permuted.sum(axis=1)) == {1}
        assert chisquare(np.bincount(permuted.argmax(axis=1) * 30 // cohort)).pvalue > FALSE_ALARM


@both_mechanisms
@pytest.mark.parametrize(("cohort", "dimensions"), [(1, 9), (7, 70_001), (256, 1001), (2100, 130)])
def test_every_column_keeps_its_values(name, cohort, dimensions, rng):
    mechanism = make_mechanism(mechanism=name, dimensions=dimensions, cohort=cohort, reports=1000)
    rows = randomise_rows(mechanism, np.ones(dimensions), [0] * cohort, rng)
    rows[:, 0], rows[:, -1] = 255 if name == "bits" else 254, 0
    batch = mechanism.shuffle(iter(np.array_split(rows, 3)), [0] * cohort, rng)
    assert np.array_equal(np.sort(unpack_batch(mechanism, batch), 0), np.sort(unpack_values(mechanism, rows), 0))


def test_levels_are_permuted_uniformly_among_cover_levels(rng):
    mechanism = make_mechanism(dimensions=8, cohort=4)
    rows = randomise_rows(mechanism, np.zeros(8), [0, 1, 2], rng)
    levels = np.array([list(mechanism.shuffle([rows], [0, 1, 2], rng).levels) for _ in range(1500)])
    assert np.all(np.sort(levels) == [0, 1, 2, DUMMY_LEVEL])
    _, histogram = np.unique(levels, axis=0, return_counts=True)
    assert len(histogram) == math.factorial(4)
    assert chisquare(histogram).pvalue > FALSE_ALARM


def test_dummy_rows_are_unbiased_bits(rng):
    mechanism = make_mechanism(dimensions=COLUMNS, cohort=5, batch_form="counts")
    histogram = np.bincount(np.frombuffer(mechanism.shuffle([], [], rng).data, np.uint8))
    assert chisquare(histogram, np.array([1, 5, 10, 10, 5, 1]) / 32 * histogram.sum()).pvalue > FALSE_ALARM


@pytest.mark.parametrize("sample", [3, 7])
def test_sampling_from_counts_is_hypergeometric(sample, rng):
    drawn = subsample_counts(np.full(COLUMNS, 4, np.uint8), 10, sample, rng)
    outcomes, histogram = np.unique(drawn, return_counts=True)
    assert chisquare(histogram, hypergeom.pmf(outcomes.astype(int), 10, 4, sample) * COLUMNS).pvalue > FALSE_ALARM


@pytest.mark.parametrize("sample", [1, 2, 4])
@pytest.mark.parametrize("generator", [SecureRandom, FewKeys])
def test_sampling_from_histograms_takes_every_subset_equally_often(sample, generator):
    values = [0, 1, 2, 4, 254]  # No two subsets of one size have the same sum.
    histograms = np.tile(np.bincount(values).astype(np.uint8), (COLUMNS, 1))
    outcomes, histogram = np.unique(subsample_sums(histograms, 5, sample, generator(bytes(32))), return_counts=True)
    assert list(outcomes) == sorted(map(sum, combinations(values, sample)))
    assert chisquare(histogram).pvalue > FALSE_ALARM
