"""Estimating a number's distribution from noisy histograms whose edges move to its quantiles."""

import math
from typing import NamedTuple

import numpy as np

from shufflefl_mq.aggregation.model_update import Float64Array
from shufflefl_mq.protocol.table_schema import MAX_BOUND

_MAGNITUDES = np.logspace(-9, 15, 193)


class Estimate(NamedTuple):
    """Values with approximate 95% intervals, which cover the privacy noise and not the sampling of people."""

    value: Float64Array
    low: Float64Array
    high: Float64Array


def project_to_simplex(values: Float64Array) -> Float64Array:
    """Return the nearest probability vector (Duchi et al., 2008)."""
    thresholds = (np.sort(values)[::-1].cumsum() - 1) / np.arange(1, len(values) + 1)
    return np.maximum(values - thresholds.max(), 0)


class NumberDistribution:
    """A piecewise-linear CDF of a number's non-missing values. Without `bounds`, the prior is signed log-normal."""

    def __init__(self, bounds: tuple[float, ...], edge_count: int) -> None:
        self._bounds, self._edge_count = np.array(bounds or (-MAX_BOUND, MAX_BOUND)), edge_count
        self._past_edges: list[Float64Array] = []
        self._stddev = 0.25  # Of one bin's probability in the latest round.
        density = np.exp(-0.5 * ((np.log10(_MAGNITUDES[1:]) - 1.3) / 2.2) ** 2)
        masses = np.r_[0, 0.12 * density[::-1], 0.05 * density.sum(), density] + 1e-9
        self._grid, self._cdf = np.r_[-_MAGNITUDES[::-1], _MAGNITUDES], masses.cumsum() / masses.sum()
        self.edges = self._get_quantiles(np.arange(1, edge_count + 1) / (edge_count + 1))
        self.knot_masses = np.full(edge_count, 1 / edge_count)
        if bounds:
            # The prior is uniform, but the first edges are partly logarithmic in case the bounds are wide.
            grid = np.union1d(self._grid.clip(*bounds), np.linspace(bounds[0], bounds[1], 33))
            log_cdf, uniform_cdf = np.interp(grid, self._grid, self._cdf), (grid - grid[0]) / np.ptp(grid)
            mixture = log_cdf - log_cdf[0] + 0.5 * uniform_cdf
            self.edges = np.interp(np.linspace(0, mixture[-1], edge_count + 2)[1:-1], mixture, grid)
            self._grid, self._cdf = grid, uniform_cdf

    def update_cdf(self, masses: Float64Array, stddev: float) -> None:
        """Apply a search round's `masses`, each with noise `stddev`, and choose the next edges."""
        masses, self._stddev = masses + (1 - masses.sum()) / len(masses), stddev
        self._past_edges.append(self.edges)
        grid = np.union1d(self._grid, self.edges)
        cells = np.diff(np.interp(grid, self._grid, self._cdf)) + 1e-15
        bins = self.edges.searchsorted(grid[1:])
        prior = np.bincount(bins, cells, len(masses))
        # Empirical Bayes: the prior's error is the part of the residual that the noise does not explain.
        variance = max(float(np.mean((masses - prior) ** 2)) - stddev**2, stddev**2 / (1 + len(self._past_edges)))
        posterior = project_to_simplex(prior + variance / (variance + stddev**2) * (masses - prior))
        if variance > stddev**2:
            # Noise in outer bins would move quantiles by orders of magnitude, so they get a geometric decay.
            significant = np.flatnonzero(posterior >= min(2 * stddev, posterior.max()))
            distances = np.abs(np.arange(len(masses)) - np.arange(len(masses)).clip(*significant[[0, -1]]))
            posterior = np.maximum(posterior, 0.1 * min(stddev, 0.1)) * 0.3**distances
        cells *= np.maximum(posterior, 1e-6)[bins] / prior[bins]
        self._grid, self._cdf = grid, np.r_[0, cells.cumsum()] / cells.sum()
        self.edges = self._get_quantiles(self._get_levels())

    def fix_knots(self) -> None:
        """Choose the last round's edges, which are also the knots of the model's curves."""
        knots, tail = self.edges.copy(), self._get_levels()[0]
        # Tail quantiles are below the noise, so the outer knots are extrapolated from inner quantiles.
        knots[[0, -1]] += 2 * (knots[[0, -1]] - self._get_quantiles(np.array([3 * tail, 1 - 3 * tail])))
        knots = knots.clip(*self._bounds)
        # The knots stay distinct in float32 when one value holds many quantiles.
        steps = np.arange(len(knots)) * max(1e-5 * np.ptp(knots), 3e-7 * np.abs(knots).max(), 1e-12)
        self.edges = (np.maximum.accumulate(knots - steps) + steps).astype(np.float32).astype(np.float64)

    def update_knot_masses(self, masses: Float64Array, stddev: float) -> None:
        """Apply the last round's `masses`, each with noise `stddev`."""
        self.knot_masses, self._stddev = project_to_simplex(masses[:-1]), stddev

    def estimate_quantiles(self, levels: Float64Array) -> Estimate:
        """Return the quantiles at `levels`. Each interval is widened to edges that a round has measured."""
        margin = 2 * self._stddev * np.sqrt((self._edge_count + 1) * levels * (1 - levels))
        measured = np.unique(np.concatenate([self._bounds, *self._past_edges]))
        low = measured[(measured.searchsorted(self._get_quantiles(levels - margin)) - 1).clip(min=0)]
        high = measured[measured.searchsorted(self._get_quantiles(levels + margin)).clip(max=len(measured) - 1)]
        return Estimate(self._get_quantiles(levels), low, high)

    def estimate_mean(self) -> Estimate:
        """Return the winsorised mean: that of the values after clamping them to the outer knots."""
        mean = np.array([self.edges @ self.knot_masses])
        margin = 1.96 * self._stddev * math.sqrt(len(self.edges) * self.edges.var())
        return Estimate(mean, mean - margin, mean + margin)

    def _get_levels(self) -> Float64Array:
        tail, uniform = min(max(0.8 * self._stddev, 0.005), 0.08), np.linspace(0, 1, self._edge_count)
        return np.asarray(tail + (1 - 2 * tail) * (0.3 * uniform + 0.7 * np.sin(np.pi / 2 * uniform) ** 2))

    def _get_quantiles(self, levels: Float64Array) -> Float64Array:
        return np.interp(levels, self._cdf, self._grid)
