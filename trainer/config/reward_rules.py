"""What a job's reward keys mean together: the manager and penalty in force, and what is wrong or unused."""

from collections.abc import Iterator
from dataclasses import dataclass

from trainer.config.keys import SCORER
from trainer.config.reward_managers import MANAGER, MANAGER_SETTINGS, MANAGERS, OVERLONG, ManagerSpec
from trainer.config.schema import Config


@dataclass(frozen=True)
class LengthPenalty:
    """DAPO's soft punishment of overlong responses (Yu et al., 2025)."""

    limit: int
    buffer: int
    factor: float
    reported: bool  # among the extra values of each response

    def of(self, length: int) -> float:
        """0 until ``buffer`` tokens before the limit, then falling to ``-factor`` there. It has no floor."""
        return min(0.0, (self.limit - self.buffer - length) / self.buffer * self.factor)


def manager_spec(config: Config) -> ManagerSpec:
    """How the reward function is called. The built-in scorers always take one response, and never fail."""
    reward = config.reward
    return MANAGERS[reward.reward_manager.name] if reward.custom_reward_function.path else ManagerSpec()


def length_penalty(config: Config) -> LengthPenalty | None:
    """The penalty that is added to the reward function's scores, if there is one."""
    settings = config.reward.reward_kwargs
    buffer = settings.overlong_buffer_cfg
    if not (buffer.enable and MANAGERS[config.reward.reward_manager.name].penalises_length):
        return None
    limit = settings.max_resp_len or config.data.max_response_length
    return LengthPenalty(limit, buffer.len, buffer.penalty_factor, buffer.log)


def reward_problems(config: Config) -> Iterator[str]:
    if (penalty := length_penalty(config)) and not 0 < penalty.buffer <= penalty.limit:
        own_limit = config.reward.reward_kwargs.max_resp_len
        limit = f"{MANAGER_SETTINGS}.max_resp_len" if own_limit else "data.max_response_length"
        yield f"{OVERLONG}.len={penalty.buffer} must be from 1 to {limit}={penalty.limit}."


def unused_reward_keys(config: Config) -> Iterator[tuple[str, list[str]]]:
    """The reward's keys and sections that the job's other settings leave unused, by reason."""
    settings = config.reward.reward_kwargs
    if not settings.overlong_buffer_cfg.enable:
        others = [f"{OVERLONG}.{name}" for name, _ in settings.overlong_buffer_cfg if name != "enable"]
        yield f"{OVERLONG}.enable is off", [*others, f"{MANAGER_SETTINGS}.max_resp_len"]
    elif not length_penalty(config):
        yield f"only for {MANAGER}=dapo", [MANAGER_SETTINGS]
    elif not settings.overlong_buffer_cfg.penalty_factor:
        yield f"{OVERLONG}.penalty_factor is 0", [MANAGER_SETTINGS]
    elif config.reward.reward_model.enable:
        yield f"the scores of {SCORER} get no length penalty", [MANAGER_SETTINGS]
