"""Finding what is wrong with the data and the reward function before any model loads."""

import logging
import reprlib
from itertools import chain

from trainer.config.rehearsal import Rehearsal
from trainer.config.roles import estimator_spec, loss_spec
from trainer.config.schema import Config
from trainer.data.prompts import PromptSets, load_prompts
from trainer.data.scorers import SCORERS, scorer_for
from trainer.errors import InputError
from trainer.rewards.function import RewardProcess

log = logging.getLogger(__name__)


def check_inputs(config: Config, rehearsal: Rehearsal) -> PromptSets | None:
    """Raise ``InputError`` for a bad data or reward file. A job with no files of its own loads no prompts."""
    check_reward_file(config)
    check_algorithm_files(config)
    if not (config.data.train_files or config.data.val_files):
        return None
    prompts = load_prompts(config, rehearsal)
    check_scorable(config, rehearsal, prompts)
    return prompts


def check_reward_file(config: Config) -> None:
    if config.reward.custom_reward_function.path:
        with RewardProcess(config) as scorer:
            scorer.load(heartbeat=lambda: None)


def check_algorithm_files(config: Config) -> None:
    """Try the job's own estimator and loss. Only a job that has one pays for importing torch."""
    if estimator_spec(config).file or loss_spec(config).file:
        from trainer.algorithms.user_checks import check_user_algorithms

        check_user_algorithms(config)


def check_vocabulary(prompts: PromptSets, vocab: int) -> None:
    """Refuse prompts with a token that lies past the model's embedding table."""
    highest = max(prompts.train_summary.highest_token, prompts.val_summary.highest_token)
    if prompts.tokenizer is None or highest < vocab:
        return
    prompt = next(prompt for prompt in chain(prompts.train, prompts.val) if max(prompt.tokens) >= vocab)
    raise InputError(
        f"{prompt.origin}: a token has the id {max(prompt.tokens)}, but the model's vocab_size is {vocab}. "
        "Check actor_rollout_ref.model.tokenizer_path and override_config."
    )


def check_scorable(config: Config, rehearsal: Rehearsal, prompts: PromptSets) -> None:
    if config.reward.custom_reward_function.path or not (problem := _built_in_problem(config, prompts)):
        return
    if not rehearsal.random_weights:
        raise InputError(problem)
    log.warning("Random weights get random rewards, but a real run would stop here. %s", problem)


def _built_in_problem(config: Config, prompts: PromptSets) -> str | None:
    """Why the built-in scorers cannot score the rows that fall to them, if they cannot."""
    train, val = prompts.train_summary, prompts.val_summary
    if config.reward.reward_model.enable:  # they then score validation alone, and only if they cover it
        row = None if val.without_scorer else val.unmatchable
    else:
        row = train.without_scorer or val.without_scorer or train.unmatchable or val.unmatchable
    if row is None:
        return None
    if scorer_for(row.data_source) is None:
        return (
            f"{row.origin}: no built-in reward scores the {config.data.reward_fn_key} "
            f"{row.data_source!r} (there are {', '.join(SCORERS)}). "
            "Set reward.custom_reward_function.path, or enable reward.reward_model."
        )
    if row.ground_truth is None:
        return f"{row.origin}: reward_model.ground_truth is null, and {row.data_source} needs one."
    return (
        f"{row.origin}: the built-in scorer of {row.data_source} can never match the ground truth "
        f"{reprlib.repr(row.ground_truth)}. Put the final answer alone in reward_model.ground_truth, such as "
        "42, or set reward.custom_reward_function.path."
    )
