"""Console warnings, each with the knob to turn. ``monitoring/alerts.yml`` has the same for Prometheus."""

import logging
from collections.abc import Iterator, Mapping

from trainer.config.keys import ACTOR
from trainer.config.schema import Alerts
from trainer.specs.phases import BATCHING_KEYS, Phase

logger = logging.getLogger(__name__)

REPEAT_STEPS = 20
_KL_ADVICE = {
    "actor/reward_kl_penalty": f"raise algorithm.kl_ctrl.kl_coef or lower {ACTOR}.optim.lr",
    "actor/kl_loss": f"raise {ACTOR}.kl_loss_coef or lower {ACTOR}.optim.lr",
    "actor/ppo_kl": f"lower {ACTOR}.optim.lr or raise {ACTOR}.ppo_mini_batch_size",
}
_GRADIENT_ADVICE = {
    "actor/grad_norm": f"lower {ACTOR}.optim.lr and check the scale of the rewards",
    "critic/grad_norm": "lower critic.optim.lr and check the scale of the rewards",
}
_UTILIZATION = "perf/gpu_utilization"
#: What to try when the GPU idles, by the part of the step that took longest.
_IDLE_ADVICE = {
    **{phase: f"raise {keys.token_limit}" for phase, keys in BATCHING_KEYS.items()},
    Phase.GEN: "raise actor_rollout_ref.rollout.gpu_memory_utilization or max_num_seqs",
    Phase.REWARD: "speed up the function in reward.custom_reward_function.path",
    "offload": "turn off param_offload, optimizer_offload or offload_policy where memory allows",
}


class ConsoleAlerts:
    """Warns when a metric crosses its threshold, and again every ``REPEAT_STEPS`` steps that it is beyond."""

    def __init__(self, thresholds: Alerts) -> None:
        self._thresholds = thresholds
        self._warned_at: dict[str, int] = {}
        self._warm = False

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, problem in self._problems(metrics):
            if step - self._warned_at.get(name, -REPEAT_STEPS) >= REPEAT_STEPS:
                self._warned_at[name] = step
                logger.warning("Step %d: %s is %.4g, %s.", step, name, metrics[name], problem)
        self._warm = True

    def close(self) -> None:
        pass

    def _problems(self, metrics: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        for key, advice_by_name in (("kl", _KL_ADVICE), ("grad_norm", _GRADIENT_ADVICE)):
            limit = getattr(self._thresholds, key)
            for name, advice in advice_by_name.items():
                if name in metrics and not metrics[name] <= limit:  # true of NaN too
                    yield name, f"beyond trainer.alerts.{key}={limit:g}: {advice}"
        floor = self._thresholds.gpu_utilization
        if self._warm and metrics.get(_UTILIZATION, floor) < floor:  # a first step compiles kernels
            longest = max(_IDLE_ADVICE, key=lambda part: metrics.get(f"timing_s/{part}", 0.0))
            advice = f"{longest} takes longest, so {_IDLE_ADVICE[longest]}, or run `tuner search`"
            yield _UTILIZATION, f"under trainer.alerts.gpu_utilization={floor:g}: {advice}"
