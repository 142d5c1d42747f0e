"""How one setting of a phase should compare in time with another. It orders trials and is never reported."""

import math
import statistics
from collections import defaultdict

from trainer.config.rehearsal import Lengths
from trainer.config.roles import round_size
from trainer.specs.phases import BATCHING_KEYS, PHASE_ROLE, UPDATES, Phase, RoleName
from trainer.units import GIB
from tuner.records import Knobs, Value
from tuner.search.observations import Observations
from tuner.space.knobs import KEYS

#: A micro-batch moves some 20 bytes per parameter, a token costs 6 FLOP per parameter, and a GPU does some
#: 300 FLOP in the time of a byte. So a micro-batch costs about this many tokens, until trials say better.
ROOFLINE_TOKENS = 1024
#: GiB per second over PCIe 5, until a trial has timed a move.
NOMINAL_BANDWIDTH = 50.0
#: These factors are not measured. They only sort a setting behind an otherwise equal one, or behind all.
SLIGHTLY_SLOWER = 1.025
LAST_RESORT = 1.5
#: The kinds of knob whose effect on time the formulas below know. The search probes any other with a trial.
MODELLED_KINDS = {
    *("dynamic", "limit", "size", "checkpointing", "share", "activation_offload"),
    *("gpu_memory_utilization", "max_num_seqs", "max_num_batched_tokens", "enforce_eager"),
    *("tensor_model_parallel_size", "decode_burst"),
}


class Costs:
    """The cost model: it counts a phase's work, to say which of two settings should be faster."""

    def __init__(self, observations: Observations, lengths: Lengths) -> None:
        self.observations, self.space = observations, observations.space
        self._engine_keys = self.space.owned(Phase.GEN)
        self._caches: dict[tuple[Value, ...], int] = {}
        self._tokens = lengths.tokens / self.space.job.world_size
        self._repeated = self._tokens - (sum(lengths.prompts) + sum(lengths.responses)) / self._ranks
        self._mean_prompt = statistics.fmean(lengths.prompts)
        self._mean_response = statistics.fmean(lengths.responses)
        self._longest_response = max(lengths.responses)
        self._padding = (max(lengths.prompts) + max(lengths.responses)) / (
            self._mean_prompt + self._mean_response
        )
        self._overhead: dict[str, float] = defaultdict(lambda: ROOFLINE_TOKENS)

    def relative(self, phase: str, knobs: Knobs) -> float:
        """A setting's cost, in units that compare only within a phase. Infinite if it cannot run."""
        if phase == Phase.GEN:
            return self._decode_rounds(knobs) if self._engine_keys else 1.0
        if not self._is_pass(phase):
            return 1.0
        return self._pass_tokens(phase, knobs, self._overhead[phase])

    def generation(self, knobs: Knobs) -> tuple[Value, ...]:
        """Equal for configs whose engines do the same work. A cache beyond the whole batch stays empty."""
        batch = self._tokens * self.space.get(knobs, Phase.GEN, "tensor_model_parallel_size")
        batch *= round_size(self.space.job) / self.space.job.data.train_batch_size
        idle = KEYS[Phase.GEN, "gpu_memory_utilization"] if self._cache_tokens(knobs) >= batch else None
        return tuple(None if key == idle else knobs[key] for key in self._engine_keys)

    def refit(self) -> None:
        """Choose, for each pass, the cost of a micro-batch that best explains its trials."""
        candidates = [ROOFLINE_TOKENS * 2 ** (half / 2) for half in range(-16, 7)]
        for phase in filter(self._is_pass, self.space.phases):
            errors = {overhead: self._misfit(phase, overhead) for overhead in candidates}
            self._overhead[phase] = min(errors, key=errors.__getitem__)

    def moved_gib(self, knobs: Knobs) -> float:
        """What a rank moves between the host and its GPU in a step."""
        moved = 0.0
        for name, role in self.space.ranges.roles.items():
            group = self.space.get(knobs, name, "fsdp_size")
            shard = self.space.ranges.shapes[name].parameters() / (group if group > 0 else self._ranks)
            weights, optimizer = (4, 8) if role.learner else (2, 0)
            if self.space.get(knobs, name, "offload_policy"):
                moved += shard * weights * 8  # in every micro-batch, so more than any offload
            else:
                moved += shard * weights * self.space.get(knobs, name, "param_offload")
                moved += shard * optimizer * bool(self.space.get(knobs, name, "optimizer_offload"))
        return (
            2 * moved / GIB * (1 if self.space.get(knobs, "actor", "offload_prefetch") else SLIGHTLY_SLOWER)
        )

    def move_seconds(self, knobs: Knobs) -> float:
        """The expected time of those moves, at the rate of the largest ones that a trial has timed."""
        seconds: dict[float, dict[str, float]] = defaultdict(dict)
        for phase, results in self.observations.results.items():
            for found in results.values():
                seconds[self.moved_gib(found.knobs)][phase] = found.result.offload_seconds
        timed = [
            moved for moved, phases in seconds.items() if moved and len(phases) == len(self.space.phases)
        ]
        rate = sum(seconds[max(timed)].values()) / max(timed) if timed else 1 / NOMINAL_BANDWIDTH
        # A frozen model's moves can take no time at all, but a learner's way to the host is never hidden.
        return max(rate, 0.5 / NOMINAL_BANDWIDTH) * self.moved_gib(knobs)

    @property
    def _ranks(self) -> int:
        return self.space.job.world_size

    def _is_pass(self, phase: str) -> bool:
        return phase in BATCHING_KEYS and PHASE_ROLE[phase] in self.space.ranges.roles

    def _pass_tokens(self, phase: str, knobs: Knobs, overhead: float) -> float:
        """A pass's work in tokens, with ``overhead`` more for each micro-batch."""
        get, role = self.space.get, PHASE_ROLE[phase]
        ulysses = get(knobs, role, "ulysses")
        work = self._computed(role) * SLIGHTLY_SLOWER ** math.log2(ulysses)
        if get(knobs, "actor" if role == "ref" else role, "packing") is False:
            work *= self._padding * self._tokens / self._computed(role)
        if phase in UPDATES and get(knobs, phase, "checkpointing"):
            whole = get(knobs, phase, "share")
            work *= whole * 4 / 3 + (1 - whole) * SLIGHTLY_SLOWER  # recomputing a layer adds a third
        resorts = bool(get(knobs, phase, "activation_offload")) + 2 * get(knobs, role, "offload_policy")
        return (work + overhead * self._micro_batches(phase, knobs, ulysses)) * LAST_RESORT**resorts

    def _computed(self, role: RoleName) -> float:
        """A rank's tokens in a packed pass, where the responses to one prompt may share it."""
        return self._tokens - self._repeated * self.space.ranges.roles[role].model.share_prompts

    def _micro_batches(self, phase: str, knobs: Knobs, ulysses: int) -> float:
        get, ranges, role = self.space.get, self.space.ranges, PHASE_ROLE[phase]
        sequences = ranges.sequences(phase, role, ulysses)
        rounds = ranges.sequences(Phase.GEN, role, ulysses) / sequences
        if not get(knobs, phase, "dynamic"):
            return rounds * math.ceil(sequences / get(knobs, phase, "size"))
        limit, tokens = get(knobs, phase, "limit"), self._computed(role)
        if limit * ulysses < ranges.longest(role):
            return math.inf
        if limit * ulysses >= sequences * ranges.longest(role) or limit >= tokens:
            return rounds
        return rounds * min(sequences, max(1, tokens / rounds / limit + 0.5))  # the last is half full

    def _misfit(self, phase: str, overhead: float) -> float:
        """How badly this cost per micro-batch explains the phase's measured times."""
        groups = defaultdict(list)
        for found in self.observations.results[phase].values():
            alike = self.space.layout(found.knobs), self.space.get(found.knobs, phase, "activation_offload")
            compute = max(found.result.seconds - found.result.offload_seconds, 1e-9)
            groups[alike].append(math.log(compute / self._pass_tokens(phase, found.knobs, overhead)))
        scatter = sum(statistics.pvariance(logs) * len(logs) for logs in groups.values())
        return scatter + (0.003 * math.log(overhead / ROOFLINE_TOKENS)) ** 2  # so that noise moves it little

    def _decode_rounds(self, knobs: Knobs) -> float:
        """The engine's steps: one per token of the longest response, and more if sequences must queue."""
        parallel, most, batched, burst, eager = (
            self.space.get(knobs, Phase.GEN, kind)
            for kind in (
                "tensor_model_parallel_size",
                "max_num_seqs",
                "max_num_batched_tokens",
                "decode_burst",
                "enforce_eager",
            )
        )
        cache = self._cache_tokens(knobs)
        if batched < most or cache < self.space.job.max_sequence_length:
            return math.inf
        sequences = self.space.ranges.sequences(Phase.GEN, "actor", parallel)
        at_once = min(sequences, most, cache / (self._mean_prompt + self._mean_response))
        rounds = self._longest_response + self._mean_response * (sequences / at_once - 1)
        rounds += sequences * self._mean_prompt / batched
        # Responses grow in training, so a cache that would hold them at full length is a little better.
        shortfall = max(0.0, 1 - cache / (sequences * self.space.job.max_sequence_length))
        rounds *= SLIGHTLY_SLOWER**shortfall
        # A call of the scheduler takes about a step. Longer bursts lose as much in tokens past a stop.
        rounds *= 1 + 1 / min(burst, 16)
        return rounds * SLIGHTLY_SLOWER ** math.log2(parallel) * (LAST_RESORT if eager else 1)

    def _cache_tokens(self, knobs: Knobs) -> int:
        engine = tuple(knobs[key] for key in self._engine_keys)
        if engine not in self._caches:
            self._caches[engine] = self.observations.model.kv_tokens(self.space.config(knobs))
        return self._caches[engine]
