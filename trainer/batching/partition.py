"""Dividing sequences evenly among micro-batches. The result depends on the weights alone."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Sequence

Item = tuple[int, int]  # weight, index
Part = list[Item]  # sorted

EXCHANGES_PER_PART = 4  # these two bound the evening out, and keep it O(n log n)
PARTNERS = 8


def split_under_cap(weights: Sequence[int], cap: int, at_least: int = 1) -> list[list[int]]:
    """The indices in few, even parts, none heavier than ``cap``.

    If ``at_least`` is no less than the number of parts found without it, there are exactly ``at_least``.
    Ranks can therefore agree on the largest of their counts in one exchange.
    """
    if max(weights, default=0) > cap:
        raise ValueError(f"A sequence of {max(weights)} tokens cannot fit under a cap of {cap}")
    items = _heaviest_first(weights)
    bound = max(1, -(-sum(weights) // cap), sum(2 * weight > cap for weight in weights))
    parts = _spread(items, max(bound, at_least))
    if not _fits(parts, cap):
        parts = _fewest(items, cap, bound)
        parts = _even_out(parts + [[] for _ in range(at_least - len(parts))])
    return _indices(parts)


def _heaviest_first(weights: Sequence[int]) -> list[Item]:
    return sorted(((weight, index) for index, weight in enumerate(weights)), reverse=True)


def _indices(parts: list[Part]) -> list[list[int]]:
    return [sorted(index for _, index in part) for part in parts]


def _load(part: Part) -> int:
    return sum(weight for weight, _ in part)


def _fits(parts: list[Part], cap: int) -> bool:
    return all(_load(part) <= cap for part in parts)


def _spread(items: list[Item], count: int) -> list[Part]:
    """Give each item to the lightest part so far, then even the parts out."""
    parts: list[Part] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for item in items:
        load, number = loads[0]
        parts[number].append(item)
        heapq.heapreplace(loads, (load + item[0], number))
    return _even_out([sorted(part) for part in parts])


def _fewest(items: list[Item], cap: int, bound: int) -> list[Part]:
    """Bisect between a count that nothing can beat, tried first, and a packing that is sure to fit."""
    best, count = _best_fit(items, cap), bound
    while count < len(best):
        parts = _spread(items, count)
        if _fits(parts, cap):
            best = parts
        else:
            bound = count + 1
        count = (bound + len(best)) // 2
    return best


def _best_fit(items: list[Item], cap: int) -> list[Part]:
    """Give each item to the fullest part that has room for it."""
    parts: list[Part] = []
    rooms: list[tuple[int, int]] = []
    for item in items:
        place = bisect_left(rooms, (item[0], 0))
        if place == len(rooms):
            rooms.append((cap, len(parts)))
            parts.append([])
        room, number = rooms.pop(place)
        parts[number].append(item)
        insort(rooms, (room - item[0], number))
    return [sorted(part) for part in parts]


def _even_out(parts: list[Part]) -> list[Part]:
    """Lighten the heaviest part, or else fill the lightest, while that is possible. No maximum ever grows."""
    order = sorted((_load(part), number) for number, part in enumerate(parts))
    last = len(parts) - 1
    reach = range(min(PARTNERS, last))
    pairs = [(last, k) for k in reach] + [(last - k, 0) for k in reach[1:]]
    for _ in range(EXCHANGES_PER_PART * len(parts)):
        for high, low in pairs:
            (more, heavy), (less, light) = order[high], order[low]
            if moved := _exchange(parts[heavy], parts[light], more - less):
                del order[high], order[low]
                insort(order, (more - moved, heavy))
                insort(order, (less + moved, light))
                break
        else:
            break
    return parts


def _exchange(heavy: Part, light: Part, gap: int) -> int:
    """Make the one move or swap that best closes the gap, if any does. Returns the weight that moved."""
    if gap < 2:
        return 0
    offers = [0, *(weight for weight, _ in light)]  # taking nothing back is a move
    remaining, best = gap, None
    for give, (weight, _) in enumerate(heavy):
        near = bisect_left(offers, weight - gap // 2)
        for take in range(max(near - 1, 0), min(near + 1, len(offers))):
            if (left := abs(gap - 2 * (weight - offers[take]))) < remaining:
                remaining, best = left, (give, take)
    if best is None:
        return 0
    give, take = best
    given = heavy.pop(give)
    if take:
        insort(heavy, light.pop(take - 1))
    insort(light, given)
    return given[0] - offers[take]
