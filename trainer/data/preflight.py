"""Finding what is wrong with the data and the reward function before any model loads."""

import logging
from collections.abc import Sequence

from trainer.config.rehearsal import Rehearsal
from trainer.config.schema import Config
from trainer.data.prompts import Prompt, PromptSets, load_prompts
from trainer.data.rewards import RewardScorer, has_function
from trainer.data.scorers import ANSWER_READERS
from trainer.errors import InputError

log = logging.getLogger(__name__)


def check_inputs(config: Config, rehearsal: Rehearsal) -> PromptSets | None:
    """Raise ``InputError`` for a bad data or reward file. A job with no files of its own loads no prompts."""
    check_reward_file(config)
    if not (config.data.train_files or config.data.val_files):
        return None
    prompts = load_prompts(config, rehearsal)
    check_scorable(config, rehearsal, prompts.train + prompts.val)
    return prompts


def check_reward_file(config: Config) -> None:
    if config.reward.custom_reward_function.path:
        with RewardScorer(config) as scorer:
            scorer.load(beat=lambda: None)


def check_vocabulary(prompts: PromptSets, vocab: int) -> None:
    if prompts.tokenizer is None:
        return
    for prompt in prompts.train + prompts.val:
        if (token := max(prompt.tokens)) >= vocab:
            raise InputError(
                f"{prompt.origin}: a token has the id {token}, but the model's vocab_size is {vocab}. "
                "Check actor_rollout_ref.model.tokenizer_path and override_config."
            )


def check_scorable(config: Config, rehearsal: Rehearsal, prompts: Sequence[Prompt]) -> None:
    if config.reward.reward_model.enable or has_function(config, prompts):
        return
    prompt = next(prompt for prompt in prompts if not has_function(config, [prompt]))
    if prompt.data_source in ANSWER_READERS:
        problem = f"{prompt.origin}: reward_model.ground_truth is null, and {prompt.data_source} needs one."
    else:
        problem = (
            f"{prompt.origin}: no built-in reward scores the {config.data.reward_fn_key} "
            f"{prompt.data_source!r} (there are {', '.join(ANSWER_READERS)}). "
            "Set reward.custom_reward_function.path, or enable reward.reward_model."
        )
    if not rehearsal.random_weights:
        raise InputError(problem)
    log.warning("Random weights get random rewards, but a real run would stop here. %s", problem)
