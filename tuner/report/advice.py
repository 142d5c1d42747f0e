"""The rules that suggest a next step, each with the gain that the study's figures give it.

A rule need not check that its gain is worth having or that its settings are valid: ``next_steps`` does.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from trainer.config.keys import ACTOR, MODEL, ROLLOUT
from trainer.config.rehearsal import Lengths
from trainer.config.reward_rules import manager_spec
from trainer.config.roles import phases, roles
from trainer.config.rules import ROLE_SECTIONS
from trainer.specs.engines import DEFAULT_ENGINE, ENGINES, FALLBACK_ENGINE
from trainer.specs.phases import BATCHING_KEYS, UPDATES, Phase
from tuner.report.forecast import Forecast, Overrides
from tuner.report.generation import percentile
from tuner.report.untried import outside_space
from tuner.report.words import count, number, setting, short_key, whole_percent
from tuner.space.knobs import KNOBS

#: Switches that change no result, and that are not searched because they are on unless the job says not.
_FAST_PATHS = (f"{MODEL}.share_prompts", f"{ROLLOUT}.enable_prefix_caching")
#: A lower limit on responses still holds this fraction of them whole.
_KEPT_WHOLE = 0.95
_FULL_NODE = 8  # GPUs
#: The most responses in a batch that the report replays to estimate a batch of twice the size.
_MOST_RESPONSES = 65_536


@dataclass(frozen=True)
class NextStep:
    """Something to try, as arguments for the user's search command."""

    name: str  # a word for the new study's folder; empty if it continues this study
    title: str
    why: str  # the figures that it follows from
    gain: float  # the estimated rise in throughput per GPU: 0.1 is 10%
    overrides: Overrides = field(default_factory=dict)
    flags: tuple[str, ...] = ()
    changes_training: str = ""  # how, as a clause; empty if the training stays the same


def search_longer(forecast: Forecast) -> Iterator[NextStep]:
    """The search was cut short with a knob still worth a trial."""
    study = forecast.study
    if study.search is None or study.search.stopped not in ("trials", "budget"):
        return
    left = [knob for knob in study.search.untried if knob.reason == "stopped" and knob.saved_seconds]
    if knob := max(left, key=lambda knob: knob.saved_seconds or 0.0, default=None):
        flags = ("--trials", str(max(10, 2 * len(study.trials))))
        if study.search.stopped == "budget":
            flags = ("--budget", f"{math.ceil(2 * study.seconds / 60)}m")
        why = f"It reached {flags[0]} before it could try {short_key(knob.key)}={setting(knob.value)}."
        yield NextStep(
            "", "Let the search go on", why, forecast.gain_of(knob.saved_seconds or 0), flags=flags
        )


def unsearched_knob(forecast: Forecast) -> Iterator[NextStep]:
    """A knob outside the study's space has a faster value that fits. Only the best such value is given."""
    study, config, ranges = forecast.study, forecast.config, forecast.ranges
    if ranges is None or study.search is None:  # an older study ran on a trainer with fewer knobs
        return
    if study.space.tune_for == "verl":  # the other knobs are those that verl lacks
        return
    now = {key: config.value(key) for key in KNOBS}
    choices = [(key, value) for key, values in outside_space(study, ranges).items() for value in values]
    gains = {
        (key, value): forecast.gain({key: value}) for key, value in choices if KNOBS[key].active(now, now)
    }
    for key, value in sorted(gains, key=lambda choice: -gains[choice]):
        if gains[key, value] > 0 and forecast.fits({key: value}):
            why = (
                f"The space {study.space.name} left it at {setting(now[key])}. By estimate, this value fits."
            )
            title = f"Set {short_key(key)} to {setting(value)}"
            yield NextStep(KNOBS[key].kind, title, why, gains[key, value], {key: value})
            return


def fast_paths(forecast: Forecast) -> Iterator[NextStep]:
    """The job computes a prompt again for each of its responses."""
    n = forecast.config.actor_rollout_ref.rollout.n
    if n > 1 and (off := {key: True for key in _FAST_PATHS if not forecast.config.value(key)}):
        why = f"Your job computes each prompt for all {n} of its responses."
        yield NextStep("shared", "Compute each prompt once", why, forecast.gain(off), dict(off))


def faster_engine(forecast: Forecast) -> Iterator[NextStep]:
    """The job generates with the transformers engine on a GPU."""
    config = forecast.config
    if config.trainer.device == "cuda" and config.actor_rollout_ref.rollout.name == FALLBACK_ENGINE:
        engine, overrides = ENGINES[DEFAULT_ENGINE], {f"{ROLLOUT}.name": DEFAULT_ENGINE}
        why = (
            f"Generation takes {number(forecast.seconds(Phase.GEN), 's')} on the transformers engine. "
            f"{engine.title} needs tuner's {engine.package} extra."
        )
        yield NextStep(
            DEFAULT_ENGINE, f"Generate with {engine.title}", why, forecast.gain(overrides), overrides
        )


def balance_ranks(forecast: Forecast) -> Iterator[NextStep]:
    """Ranks wait for each other in the passes, and nothing evens out their tokens."""
    if not forecast.config.trainer.balance_batch:
        waited = sum(p.wait_seconds for name, p in forecast.best.phases.items() if name in BATCHING_KEYS)
        why = f"Ranks wait {number(waited, 's')} per step for each other in the forward passes and updates."
        title, overrides = "Give the ranks equal numbers of tokens", {"trainer.balance_batch": True}
        yield NextStep("balanced", title, why, forecast.gain_of(waited), overrides)


def more_reward_calls(forecast: Forecast) -> Iterator[NextStep]:
    """The step waits for the user's reward function, whose calls run in several waves."""
    config = forecast.config
    responses = math.ceil(
        config.data.train_batch_size * config.actor_rollout_ref.rollout.n / config.world_size
    )
    now, waited = config.reward.max_concurrent_calls, forecast.seconds(Phase.REWARD)
    if config.reward.reward_model.enable or not config.reward.custom_reward_function.path:
        return
    # With 1, the user has said that the function cannot take calls at once.
    if now == 1 or manager_spec(config).whole_batch:
        return
    calls = min(responses, 4 * now)
    whole = waited + forecast.seconds(Phase.OLD_LOG_PROB, Phase.REF, Phase.VALUES)
    saved = min(waited, whole * (1 - math.ceil(responses / calls) / math.ceil(responses / now)))
    why = (
        f"The step waits {number(waited, 's')} for it, with {now:,} of a rank's {responses:,} calls at "
        "a time. This helps if the function waits for a service that can take more."
    )
    overrides = {"reward.max_concurrent_calls": calls}
    yield NextStep("calls", "Call the reward function more at once", why, forecast.gain_of(saved), overrides)


def more_gpus(forecast: Forecast) -> Iterator[NextStep]:
    """The best config offloads to fit, and would not need to on twice the GPUs, which shard it further."""
    config, trainer = forecast.config, forecast.config.trainer
    sections = [ROLE_SECTIONS[role][1] for role in roles(config)]
    keys = [f"{fsdp}.{kind}" for fsdp in sections for kind in ("param_offload", "optimizer_offload")]
    keys += [f"{fsdp}.offload_policy" for fsdp in sections]
    resident: Overrides = {key: False for key in keys if config.value(key)}
    per_node = 2 * trainer.n_gpus_per_node
    if trainer.device != "cuda" or trainer.nnodes > 1 or per_node > _FULL_NODE or not resident:
        return
    larger = resident | {"trainer.n_gpus_per_node": per_node}
    if forecast.runs(larger) and forecast.fits(larger) and not forecast.fits(resident):
        why = f"On {count(config.world_size, 'GPU')} the job must offload. On {per_node} it need not."
        flags = ("--gpus", str(per_node), *(() if forecast.study.method.emulated else ("--emulate",)))
        overrides = {
            "data.train_batch_size": config.data.train_batch_size
        }  # the starter job's follows --gpus
        yield NextStep(
            f"{per_node}gpus", f"Use {per_node} GPUs", why, forecast.gain(larger), overrides, flags
        )


def bypass_log_probs(forecast: Forecast) -> Iterator[NextStep]:
    """The actor recomputes log-probs that the engine has already given."""
    if seconds := forecast.seconds(Phase.OLD_LOG_PROB):
        overrides = {"algorithm.rollout_correction.bypass_mode": True}
        yield NextStep(
            "bypass",
            "Take the old log-probs from the engine",
            f"Computing them again takes {number(seconds, 's')} per step.",
            forecast.gain(overrides),
            overrides,
            changes_training="the engine's log-probs differ a little from the actor's",
        )


def drop_kl(forecast: Forecast) -> Iterator[NextStep]:
    """The reference model runs only for the KL term, and so may the pass for the old log-probs."""
    if Phase.REF in forecast.best.phases:
        # Both keys, since the starter job switches one on if the other is off.
        overrides = {"algorithm.use_kl_in_reward": False, f"{ACTOR}.use_kl_loss": False}
        kept = phases(forecast.config.with_values(overrides))
        dropped = [name for name in forecast.best.phases if name not in kept]
        yield NextStep(
            "no-kl",
            "Train without the KL term",
            f"It costs {number(forecast.seconds(*dropped), 's')} per step, in {' and '.join(dropped)}.",
            forecast.gain(overrides),
            overrides,
            changes_training="nothing then keeps the policy near the reference model",
        )


def one_epoch(forecast: Forecast) -> Iterator[NextStep]:
    """The updates go over each batch more than once."""
    epochs = {
        f"{ROLE_SECTIONS[name][0]}.ppo_epochs": role.learner.ppo_epochs
        for name, role in roles(forecast.config).items()
        if role.learner
    }
    if (most := max(epochs.values())) > 1:
        overrides: Overrides = dict.fromkeys(epochs, 1)
        yield NextStep(
            "one-epoch",
            "Go over each batch once",
            f"The updates take {number(forecast.seconds(*UPDATES), 's')} for {most} epochs.",
            forecast.gain(overrides),
            overrides,
            changes_training="each batch then gives fewer optimizer steps",
        )


def shorter_responses(forecast: Forecast) -> Iterator[NextStep]:
    """Generation waits for a few long responses. Assumed lengths follow the limit, so they show nothing."""
    lengths = forecast.lengths
    if lengths is None or forecast.study.method.lengths != "rollout":
        return
    limit = percentile(lengths.responses, _KEPT_WHOLE)
    step = 1 << max(0, limit.bit_length() - 4)
    limit = math.ceil(limit / step) * step
    if cut := sum(length > limit for length in lengths.responses) / len(lengths.responses):
        overrides = {"data.max_response_length": limit}
        shorter = lengths.model_copy(update={"responses": tuple(min(n, limit) for n in lengths.responses)})
        yield NextStep(
            "shorter",
            f"Limit responses to {limit:,} tokens",
            f"Generation waits for responses of up to {max(lengths.responses):,} tokens.",
            forecast.gain(overrides, shorter),
            overrides,
            changes_training=f"{whole_percent(cut)} of the responses would be cut off",
        )


def larger_batch(forecast: Forecast) -> Iterator[NextStep]:
    """A step has costs that do not grow with its batch, such as the wait for the longest response."""
    config, lengths = forecast.config, forecast.lengths
    if lengths is None or config.algorithm.filter_groups.enable or len(lengths.responses) > _MOST_RESPONSES:
        return
    overrides = {"data.train_batch_size": 2 * config.data.train_batch_size}
    for name, role in roles(config).items():
        if role.learner:
            overrides[f"{ROLE_SECTIONS[name][0]}.ppo_mini_batch_size"] = 2 * role.learner.ppo_mini_batch_size
    doubled = Lengths(prompts=2 * lengths.prompts, responses=2 * lengths.responses)
    if (gain := forecast.gain(overrides, doubled)) <= 0:
        return
    step, then = forecast.best.step_seconds, forecast.phase_seconds(overrides, doubled)
    most = max(then, key=lambda name: 2 * forecast.seconds(name) - then[name])
    yield NextStep(
        "double-batch",
        "Double the batch",
        f"With twice the responses, a step would go from {number(step)} to only "
        f"{number(2 * step / (1 + gain), 's')}. The largest saving is in {most}, which would take "
        f"{number(then[most], 's')} where two steps now take {number(2 * forecast.seconds(most), 's')}.",
        gain,
        overrides,
        changes_training="the same data then gives half as many optimizer steps",
    )


RULES: tuple[Callable[[Forecast], Iterator[NextStep]], ...] = (
    *(search_longer, unsearched_knob, fast_paths, faster_engine, balance_ranks, more_reward_calls, more_gpus),
    *(bypass_log_probs, drop_kl, one_epoch, shorter_responses, larger_batch),
)
