"""Everything that a job reads, opened and checked before any model is built."""

import logging
from dataclasses import dataclass
from typing import Self

from transformers import PreTrainedTokenizerBase

from trainer.config.rehearsal import Rehearsal
from trainer.config.roles import roles
from trainer.config.schema import Config
from trainer.data.prompts import PromptSets, load_prompts
from trainer.data.tokenizer import load_tokenizer, local_tokenizer
from trainer.errors import InputError
from trainer.models.lora import read_saved
from trainer.models.source import ModelSource
from trainer.models.vocabulary import check_critic_vocabulary
from trainer.pretrained.adapter import adapter_of
from trainer.pretrained.checks import check_shapes
from trainer.pretrained.downloads import download_models
from trainer.rollout.settings import require_engine
from trainer.runtime.preflight import (
    check_algorithm_files,
    check_reward_file,
    check_scorable,
    check_vocabulary,
)
from trainer.specs.families import Shape
from trainer.specs.phases import RoleName

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    """A job's prompts, the sources of its models, and the reward model's tokenizer."""

    prompts: PromptSets
    sources: dict[RoleName, ModelSource]
    reward_tokenizer: PreTrainedTokenizerBase | None

    @classmethod
    def open(cls, config: Config, rehearsal: Rehearsal) -> Self:
        """Open and check all of them. Raises ``InputError`` for whatever would stop the job later."""
        require_engine(config)
        check_reward_file(config)
        check_algorithm_files(config)
        download_models(config, rehearsal)
        check_critic_vocabulary(config, rehearsal)
        built = roles(config)
        sources: dict[RoleName, ModelSource] = {}
        for name, role in built.items():
            same = (sources[other] for other in sources if built[other].model == role.model)
            sources[name] = next(same, None) or ModelSource.open(
                role.model, random_weights=rehearsal.random_weights
            )
        shapes = {name: source.shape for name, source in sources.items()}
        check_shapes(config, shapes)
        actor = sources["actor"]
        if actor.shape.tied and actor.files and actor.files.has_own_head():
            raise InputError(
                f"The model {actor.files.path} stores an lm_head that differs from its embedding, but its "
                "config ties them. Set +actor_rollout_ref.model.override_config.tie_word_embeddings=false."
            )
        _check_saved_adapters(config, shapes)
        prompts = load_prompts(config, rehearsal)
        check_scorable(config, rehearsal, prompts)
        check_vocabulary(prompts, actor.shape.vocab)
        tokenizer = None
        if "reward_model" in built:
            load = local_tokenizer if rehearsal.random_weights else load_tokenizer
            tokenizer = load(built["reward_model"].model)
        return cls(prompts, sources, tokenizer)

    @property
    def stop_tokens(self) -> frozenset[int]:
        tokenizer = self.prompts.tokenizer
        own = {tokenizer.eos_token_id} if tokenizer and tokenizer.eos_token_id is not None else set()
        return frozenset(self.sources["actor"].end_tokens | own)


def _check_saved_adapters(config: Config, shapes: dict[RoleName, Shape]) -> None:
    for name, role in roles(config).items():
        if role.learner and (adapter := adapter_of(role.model, shapes[name])):
            read_saved(adapter)
            if adapter.dropout:
                log.warning(
                    "The %s's adapter is trained without its lora_dropout=%g, so that the update sees the "
                    "policy that sampled.",
                    name,
                    adapter.dropout,
                )
