"""The memory that each phase of a job needs in verl 0.9.1, derived from its source.

verl shards and offloads with FSDP2 as this trainer does. So its estimate is this trainer's with the fast
paths off, plus what verl holds and this trainer does not. Those allowances are added to the phase's peak
wherever in the phase they arise, which errs on the safe side.
"""

import math

from trainer.config.keys import ACTOR, REF
from trainer.config.roles import engine_spec, roles
from trainer.config.schema import Config
from trainer.config.verl.differences import as_in_verl, without_fast_paths
from trainer.rollout.settings import temperature_of
from trainer.specs.phases import BATCHING_KEYS, PHASE_ROLE, UPDATES, Phase
from trainer.units import GIB
from tuner.estimate.memory.allowances import CUDA_RUNTIME
from tuner.estimate.memory.layout import FP32, Layout
from tuner.estimate.memory.micro_batch import MicroBatch, fullest
from tuner.estimate.memory.model import MemoryModel, PhaseMemory

#: An engine's server is another process with its own CUDA runtime. It also compiles the model and captures
#: graphs for prefill, and all of that stays while it sleeps.
SERVER = CUDA_RUNTIME + 1.0 * GIB
#: The fraction of the GPU that the reward model's server takes by default.
REWARD_SERVER_FRACTION = 0.5
#: The tokens that the fused head takes at a time, and its bytes for each logit in forward and in backward.
FUSED_CHUNK, FUSED_FORWARD, FUSED_BACKWARD = 512, 14, 26
#: Bytes for each logit while the entropy is computed: fp32 logits, probabilities and their product.
ENTROPY = 3 * FP32
#: The parts that are there for the whole of a phase.
_RESTING = ("weights", "optimizer", "engine", "runtime")


class VerlMemoryModel(MemoryModel):
    """Estimates a job's memory on a GPU under verl. No measurement of this trainer corrects it."""

    def phases(self, config: Config) -> dict[str, PhaseMemory]:
        run = self._as_run(config)
        found = super().phases(_without_logits(run)).items()
        return {name: self._with_allowances(run, name, memory) for name, memory in found}

    def phase(self, config: Config, name: str) -> PhaseMemory:
        run = self._as_run(config)
        return self._with_allowances(run, name, super().phase(_without_logits(run), name))

    def required_gib(self, config: Config, phase: str) -> float:
        """What a phase needs, as far as its own knobs decide that.

        It is 0 for a pass that verl batches by the keys of another, since that other one needs more.
        """
        follows = phase == Phase.VALUES or (phase == Phase.REF and config.actor_rollout_ref.model.uses_lora)
        return 0.0 if follows else self.phase(config, phase).need_gib

    def host_gib(self, config: Config) -> float:
        return super().host_gib(self._as_run(config))

    def engine_problem(self, config: Config) -> str | None:
        free = self.gpu_gib
        if engine_spec(config).verl_counts_free_memory:  # verl loads its models before it starts the engine
            parts = self.phase(config, Phase.GEN).parts
            free -= parts["weights"] + parts["runtime"] + CUDA_RUNTIME / GIB
        return MemoryModel(self.shapes, free).engine_problem(self._as_run(config))

    def _as_run(self, config: Config) -> Config:
        return without_fast_paths(with_all_passes(config), self.shapes)[0]

    def _with_allowances(self, config: Config, phase: str, ours: PhaseMemory) -> PhaseMemory:
        parts = dict(ours.parts)
        parts["engine"] += SERVER * (1 + config.reward.reward_model.enable) / GIB
        parts["weights"] += self._frozen_in_fp32(config, phase) / GIB
        resting = {name: parts[name] for name in _RESTING}
        role = roles(config).get(PHASE_ROLE[phase]) if phase in BATCHING_KEYS else None
        if phase == Phase.UPDATE_WEIGHTS:
            parts["gathered"] = self._weight_sync(config) / GIB
        if role is None:
            return PhaseMemory(parts, ours.moment)
        if phase == Phase.REWARD:
            served = {"reward_server": REWARD_SERVER_FRACTION * self.gpu_gib}
            return PhaseMemory(resting | served, "the reward model's server")
        layout = Layout.of(config, role, self.shapes[role.name])
        batches = fullest(config, phase, role)
        parts["activations"] += min(_prompts_in_last_layer(layout, batch) for batch in batches) / GIB
        if layout.head_chunk:
            parts["head"] = _head(config, phase, layout, max(batch.tokens for batch in batches)) / GIB
        peaks = [PhaseMemory(parts, ours.moment)]
        if phase in UPDATES and not layout.fsdp.offload_policy:
            # torch's unfused AdamW copies one of its two moments, and the gradients are as large.
            peaks.append(
                PhaseMemory(resting | {"gradients": layout.optimizer_bytes / GIB}, "the optimizer step")
            )
        return max(peaks, key=lambda peak: peak.need_gib)

    def _frozen_in_fp32(self, config: Config, phase: str) -> float:
        """What it adds that verl stores the frozen weights under LoRA in fp32, as it does trained ones."""
        built = roles(config)
        actor, running = Layout.of(config, built["actor"], self.shapes["actor"]), PHASE_ROLE.get(phase)
        in_use = running in built and built[running].held_by == "actor"
        if actor.fsdp.offload_policy or (actor.offloads_weights and not in_use):
            return 0.0
        return (FP32 - actor.stored_width) * actor.parameters / actor.shards

    def _weight_sync(self, config: Config) -> float:
        """A bucket, and the largest tensor in fp32: gathered, in the gather's buffer, and the one before."""
        megabytes = config.actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes
        return (megabytes << 20) + 3 * FP32 * self.shapes["actor"].embedding_parameters


def with_all_passes(config: Config) -> Config:
    """The job as verl reads it, for estimates only.

    verl never skips the pass for the old log-probs. With several epochs, nor does this trainer.
    """
    return as_in_verl(config)[0].with_values({f"{ACTOR}.ppo_epochs": 2})


def _without_logits(config: Config) -> Config:
    """The job with next to no memory in this trainer's head, which verl's replaces."""
    return config.with_values({f"{section}.entropy_from_logits_chunk_size": 1 for section in (ACTOR, REF)})


def _prompts_in_last_layer(layout: Layout, batch: MicroBatch) -> float:
    """transformers runs the last MLP and the final norm on prompt tokens too, as this trainer does not."""
    shape = layout.shape
    return layout.width * max(0, batch.tokens - batch.outputs) * 4 * (shape.intermediate + shape.hidden)


def _head(config: Config, phase: str, layout: Layout, tokens: int) -> float:
    """What verl holds to turn a micro-batch's hidden states into log-probs, prompt tokens included."""
    shape, width, update = layout.shape, layout.width, phase in UPDATES
    if layout.fused_head:
        chunk = min(FUSED_CHUNK, tokens) * shape.vocab * (FUSED_BACKWARD if update else FUSED_FORWARD)
        # Each chunk makes a gradient for the whole table, while the one before it is still there.
        return chunk + 2 * width * shape.embedding_parameters * update
    packed, actor = config.actor_rollout_ref.model.use_remove_padding, config.actor_rollout_ref.actor
    # The logits, a copy for each rescaling or unpadding, and in an update the log-softmax and the gradient.
    scaled = temperature_of(config.actor_rollout_ref.rollout) != 1
    copies = 1 + scaled + (not packed) + (not shape.fast) + 2 * update
    logits = width * copies * tokens * shape.vocab
    if update and actor.entropy_coeff:  # autograd keeps every chunk, and one more fp32 tensor in backward
        return logits + (ENTROPY + FP32) * tokens * shape.vocab
    if phase == Phase.OLD_LOG_PROB:
        return logits + ENTROPY * min(layout.head_chunk if packed else math.inf, tokens) * shape.vocab
    return logits
