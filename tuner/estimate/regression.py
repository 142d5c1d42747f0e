"""A small Bayesian linear regression, with which measurements correct the estimates of time and memory."""

import random
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

#: The possible causes of an estimate's error, each with what one standard deviation of it adds.
Terms = Mapping[Hashable, float]
_FREEDOM, _ITERATIONS = 3, 12


class Residual(NamedTuple):
    """How far one measurement is from its estimate."""

    terms: Terms
    error: float  # measured minus estimated
    noise: float  # the measurement's standard deviation


class Regression:
    """Explains residuals as a weighted sum of their terms.

    Each weight's prior is Student's t with a scale of 1. Its heavy tails let one term explain a surprise
    and leave the others as they were. The posterior is the variational one, a normal distribution whose prior
    precisions are fitted in turn with it.
    """

    def __init__(self, residuals: Iterable[Residual]) -> None:
        rows = list(residuals)
        self._index = {name: at for at, name in enumerate(dict.fromkeys(n for r in rows for n in r.terms))}
        design = np.array([self._vector(row.terms) / row.noise for row in rows])
        design = design.reshape(len(rows), len(self._index))
        errors, prior = np.array([row.error / row.noise for row in rows]), np.ones(len(self._index))
        observed, pull = design.T @ design, design.T @ errors
        for _ in range(_ITERATIONS):
            self._root = np.linalg.inv(np.linalg.cholesky(observed + np.diag(prior)))  # of the covariance
            mean = self._root.T @ (self._root @ pull)
            prior = (_FREEDOM + 1) / (_FREEDOM + mean**2 + (self._root**2).sum(0))
        self._weights = dict(zip(self._index, mean.tolist(), strict=True))

    def mean(self, terms: Terms) -> float:
        """The expected error of an estimate with these terms."""
        return sum(size * self._weights.get(name, 0.0) for name, size in terms.items())

    def variance(self, terms: Terms) -> float:
        unseen = sum(size**2 for name, size in terms.items() if name not in self._index)
        spread = self._root @ self._vector(terms)
        return float(spread @ spread) + unseen

    def draw(self, generator: random.Random) -> Mapping[Hashable, float]:
        """One draw from the posterior, as each weight's distance from its mean."""
        offsets = self._root.T @ np.array([generator.gauss() for _ in self._index])
        return defaultdict(generator.gauss, zip(self._index, offsets.tolist(), strict=True))

    def _vector(self, terms: Terms) -> np.ndarray:
        return np.array([terms.get(name, 0.0) for name in self._index])
