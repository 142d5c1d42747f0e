"""Validation's mean, best, worst and majority at n, under verl's names."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

#: A response's reward, and what else the reward function returned for it.
Values = Mapping[str, float | str]

#: The value that holds a response's final answer, by which the majority votes.
VOTE = "pred"
RESAMPLES, SEED = 1000, 42  # verl's


def validation_metrics(sources: Sequence[str], responses: Sequence[Values], prefix: str) -> dict[str, float]:
    """Statistics keyed ``<section>/<source>/<name>/<statistic>``, given each prompt's source.

    Each is taken over a prompt's responses, and then averaged over the prompts that have it. The section is
    ``prefix``, except that the lesser figures of ``val-core`` go under ``val-aux``.
    """
    n = len(responses) // len(sources)
    with_accuracy = {sources[id // n] for id, values in enumerate(responses) if "acc" in values}
    by_key: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for place, source in enumerate(sources):
        # A result with no accuracy counts as wrong. Leaving it out would flatter the model.
        defaults = {"acc": 0.0} if source in with_accuracy else {}
        group = [{**defaults, **values} for values in responses[place * n : (place + 1) * n]]
        for name in dict.fromkeys(name for values in group for name in values):
            for statistic, value in _statistics(group, name):
                by_key[source, name, statistic].append(value)
    metrics = {}
    for (source, name, statistic), figures in by_key.items():
        core = "acc" if source in with_accuracy else "reward"
        for section in _sections(name, statistic, core, n) if prefix == "val-core" else [prefix]:
            metrics[f"{section}/{source}/{name}/{statistic}"] = sum(figures) / len(figures)
    return metrics


def _sections(name: str, statistic: str, core: str, n: int) -> list[str]:
    """verl's section for a figure. The mean reward is under ``val-core`` as well, whatever else there is."""
    if name == core and statistic.partition("/")[0] in (f"mean@{n}", f"best@{n}", f"maj@{n}"):
        return ["val-core"]
    return ["val-core", "val-aux"] if (name, statistic) == ("reward", f"mean@{n}") else ["val-aux"]


def _statistics(group: Sequence[Values], name: str) -> Iterator[tuple[str, float]]:
    """One prompt's statistics of one value, over the responses that have a number for it."""
    n, having = len(group), [values for values in group if not isinstance(values.get(name, ""), str)]
    if not having:
        return
    numbers = np.array([values[name] for values in having], dtype=np.float64)
    yield f"mean@{n}", float(numbers.mean())
    if n == 1:
        return
    yield f"std@{n}", float(numbers.std())
    votes = tuple(values[VOTE] for values in having) if all(VOTE in values for values in having) else None
    for size in [*(1 << power for power in range(1, (n - 1).bit_length())), n]:
        drawn = numbers[_resamples(len(numbers), size)]
        picks = {"best": drawn.max(axis=1), "worst": drawn.min(axis=1)}
        if votes:
            picks["maj"] = numbers[_majorities(votes, size)]
        for kind, picked in picks.items():
            yield f"{kind}@{size}/mean", float(picked.mean())
            yield f"{kind}@{size}/std", float(picked.std())


@lru_cache(maxsize=32)
def _resamples(count: int, size: int) -> NDArray[np.int64]:
    """Rows of ``size`` draws with replacement. They are the same for every prompt and every validation."""
    return np.random.RandomState(SEED).choice(count, (RESAMPLES, size))


@lru_cache(maxsize=32)  # each of a prompt's values has the same votes
def _majorities(votes: tuple[float | str, ...], size: int) -> NDArray[np.int64]:
    """For each resample, the first response in it whose answer is as common as any."""
    drawn, rows = _resamples(len(votes), size), np.arange(RESAMPLES)
    labels = {vote: label for label, vote in enumerate(votes)}
    ballots = np.array([labels[vote] for vote in votes])[drawn] + len(votes) * rows[:, None]
    return drawn[rows, np.bincount(ballots.ravel())[ballots].argmax(axis=1)]
