"""The knobs of a space as the parameters of an Optuna study."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from tuner.space.declaration import Knobs, Value
from tuner.space.space import Space


class Parameters:
    """Sizes and fractions are numeric, and a sampled number stands for the nearest value of its grid."""

    def __init__(self, space: Space) -> None:
        self._space = space
        #: Each knob's values, smallest first.
        self.grids = {key: sorted(values, key=self._number) for key, values in space.values.items()}
        self._numbers = {key: list(map(self._number, grid)) for key, grid in self.grids.items()}
        self.distributions = {key: self._distribution(key) for key in self.grids}

    def position(self, key: str, value: Value) -> float:
        """Where a value lies in the knob's grid, from 0 to 1."""
        return bisect_left(self._numbers[key], self._number(value or 0)) / max(1, len(self.grids[key]) - 1)

    def of(self, knobs: Knobs) -> dict[str, Any]:
        """A config's parameters. A knob that the user has left unset gets its smallest value."""
        return {k: self._numbers[k][0] if v is None else self._number(v) for k, v in knobs.items()}

    def knobs(self, params: Mapping[str, Any]) -> Knobs:
        """The config of the space that these parameters stand for."""
        nearest = {key: self.nearest(key, params[key]) for key in self.grids if key in params}
        return self._space.canonical(self._space.own | nearest)

    def nearest(self, key: str, number: float) -> Value:
        return min(self.grids[key], key=lambda value: abs(self._number(value) - number))

    def _number(self, value: Any) -> Any:
        return self._space.job.world_size if value == -1 else value  # a group of -1 is all the ranks

    def _distribution(self, key: str) -> BaseDistribution:
        """It covers the user's own value too, which trial 0 has even if it lies outside the space."""
        numbers = [*self._numbers[key], *self.of({key: self._space.own[key]}).values()]
        low, high = min(numbers), max(numbers)
        if isinstance(low, bool):
            return CategoricalDistribution((False, True))
        if all(isinstance(number, int) for number in numbers):
            return IntDistribution(low, high, log=low > 0)
        return FloatDistribution(low, high)
