"""The values by which a numeric knob saves memory: small steps for a plan, and large ones after an OOM."""

import math
from collections.abc import Callable, Iterator

from trainer.config.roles import engine_spec, roles
from trainer.config.rules import longest_sequence
from trainer.config.schema import Config
from trainer.specs.phases import BATCHING_KEYS, Phase
from tuner.space.declaration import Knob
from tuner.space.ranges import sequences_per_group

#: From these sizes up, a smaller setting costs little speed.
AMPLE_TOKENS, AMPLE_SEQUENCES, AMPLE_UTILIZATION = 4096, 4, 0.3
UTILIZATIONS = tuple(twentieths / 20 for twentieths in range(1, 20))
UTILIZATION_STEP = 0.1  # after an OOM


def halving(least: int) -> Callable[[Config, Knob], Iterator[int]]:
    """Steps that halve the knob's value until it is ``least``."""

    def steps(config: Config, knob: Knob) -> Iterator[int]:
        size = config.value(knob.key)
        while size > least:
            size = max(least, size // 2)
            yield size

    return steps


def rising(*values: float) -> Callable[[Config, Knob], list[float]]:
    """Steps through those of the values that are above the knob's."""
    return lambda config, knob: [value for value in values if value > config.value(knob.key)]


def fewer_tokens(config: Config, knob: Knob) -> list[int]:
    if not config.value(BATCHING_KEYS[knob.owner].dynamic):
        return []
    return _round_sizes_below(config.value(knob.key), _one_sequence(config, knob))


def fewer_sequences(config: Config, knob: Knob) -> list[int]:
    if config.value(BATCHING_KEYS[knob.owner].dynamic):
        return []
    return _round_sizes_below(config.value(knob.key), 1)


def half_the_tokens(config: Config, knob: Knob, phase: str) -> int | None:
    """Half of what a micro-batch could hold, which may be far less than its limit, down to one sequence."""
    one, sequences = _one_sequence(config, knob), _sequences(config, knob)
    return max(one, min(config.value(knob.key), sequences * one) // 2) if sequences > 1 else None


def half_the_sequences(config: Config, knob: Knob, phase: str) -> int:
    """Half of what a micro-batch could hold, which may be far less than its size."""
    return math.ceil(min(config.value(knob.key), _sequences(config, knob)) / 2)


def lower_utilizations(config: Config, knob: Knob) -> list[float]:
    return [value for value in reversed(UTILIZATIONS) if value < config.value(knob.key)]


def much_lower_utilization(config: Config, knob: Knob, phase: str) -> float | None:
    if not engine_spec(config).preallocates:
        return None
    present: float = config.value(knob.key)
    return min(present, max(round(present - UTILIZATION_STEP, 2), AMPLE_UTILIZATION))


def fewer_generated(config: Config, knob: Knob) -> list[int]:
    """An engine that does not preallocate takes memory for each sequence that it generates at once."""
    return [] if engine_spec(config).preallocates else list(halving(1)(config, knob))


def half_the_generated(config: Config, knob: Knob, phase: str) -> int | None:
    if engine_spec(config).preallocates or phase == Phase.UPDATE_WEIGHTS:
        return None
    sequences = sequences_per_group(config, knob.owner, roles(config)[knob.role], 1)
    return math.ceil(min(config.value(knob.key), sequences) / 2)


def larger_groups(config: Config, knob: Knob) -> list[int]:
    return [size for size in (2, 4, 8) if size > config.value(knob.key)]


def larger_engines(config: Config, knob: Knob) -> list[int]:
    most = config.trainer.n_gpus_per_node if engine_spec(config).preallocates else 1
    return [size for size in larger_groups(config, knob) if size <= most]


def _one_sequence(config: Config, knob: Knob) -> int:
    """The tokens of the longest sequence on one rank of its Ulysses group."""
    return math.ceil(longest_sequence(config, knob.role)[0] / roles(config)[knob.role].ulysses)


def _sequences(config: Config, knob: Knob) -> int:
    role = roles(config)[knob.role]
    return sequences_per_group(config, knob.owner, role, role.ulysses)


def _round_sizes_below(size: int, least: int) -> list[int]:
    """Powers of two and the sizes halfway between them, downwards, and at last ``least``."""
    sizes = {least} | {factor << power for power in range(size.bit_length()) for factor in (1, 3)}
    return [each for each in sorted(sizes, reverse=True) if least <= each < size]
