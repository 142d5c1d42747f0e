"""verl's reward managers, which say how the reward function is called, and their config keys."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from trainer.config.section import Section, setting

MANAGER = "reward.reward_manager.name"
MANAGER_SETTINGS = "reward.reward_kwargs"
OVERLONG = f"{MANAGER_SETTINGS}.overlong_buffer_cfg"


@dataclass(frozen=True)
class ManagerSpec:
    """How a manager differs from calling the function once per response, with keywords."""

    whole_batch: bool = False  # one call gets lists of all the responses
    positional: bool = False
    failure_scores_zero: bool = False  # rather than stopping the run
    penalises_length: bool = False
    passes_experiment_name: bool = False  # in ``extra_info``


MANAGERS = {
    "naive": ManagerSpec(),
    "dapo": ManagerSpec(penalises_length=True),
    "batch": ManagerSpec(whole_batch=True),
    "prime": ManagerSpec(positional=True, failure_scores_zero=True),
    "gdpo": ManagerSpec(passes_experiment_name=True),
}

if TYPE_CHECKING:
    ManagerName = str
else:  # a type checker cannot follow a Literal that is built from a registry
    ManagerName = Literal[tuple(MANAGERS)]


class RewardManager(Section):
    """Which manager calls the reward function."""

    name: ManagerName = setting("naive", "How the reward function is called; dapo adds the length penalty.")


class OverlongBuffer(Section):
    """DAPO's penalty for responses that come close to the length limit."""

    enable: bool = setting(False, "Penalise overlong responses, under the dapo manager.")
    len: NonNegativeInt = setting(0, "How many tokens before max_resp_len the penalty starts.")
    penalty_factor: NonNegativeFloat = setting(0.0, "The penalty of a response of max_resp_len tokens.")
    log: bool = setting(False, "Report the penalty as overlong_reward and overlong.")


class ManagerSettings(Section):
    """The settings of the dapo manager."""

    overlong_buffer_cfg: OverlongBuffer = OverlongBuffer()
    max_resp_len: PositiveInt | None = setting(
        None, "The length at which the penalty reaches penalty_factor; null uses data.max_response_length."
    )
