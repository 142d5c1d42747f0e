"""A job's tokenized prompts, and the order in which it trains on them."""

from __future__ import annotations

import hashlib
import json
import logging
import math
import random
import sys
import tempfile
import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

from trainer.config.rehearsal import Rehearsal
from trainer.config.roles import round_size
from trainer.config.schema import Config, Data
from trainer.data import starter
from trainer.data.cache import PROGRESS_SECONDS, cached
from trainer.data.files import file_digest
from trainer.data.mapped import MappedSequence
from trainer.data.preparation import BYTES_PER_TOKEN, Prompt, PromptSummary, prepare
from trainer.data.rows import SourceExample, read_rows
from trainer.data.shards import find_files
from trainer.data.tokenizer import encode, load_tokenizer, local_tokenizer, render
from trainer.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

T = TypeVar("T")
#: The cache key leaves these out: they do not change prepared prompts, or it covers their effect.
UNKEYED_SETTINGS = {
    *("train_files", "val_files", "train_max_samples", "val_max_samples", "shuffle", "seed"),
    *("train_batch_size", "gen_batch_size", "max_response_length"),
}
KEYED_LIBRARIES = ("transformers", "tokenizers", "jinja2", "pyarrow")


@dataclass(frozen=True)
class PromptSets:
    """The job's training and validation prompts, and the tokenizer that made them."""

    train: Sequence[Prompt]
    val: Sequence[Prompt]
    tokenizer: PreTrainedTokenizerBase | None  # none: the tokens are stand-ins
    train_summary: PromptSummary
    val_summary: PromptSummary

    @property
    def fingerprint(self) -> str:
        """A digest of the training rows' content, whatever their files are called."""
        return self.train_summary.fingerprint


def load_prompts(config: Config, rehearsal: Rehearsal) -> PromptSets:
    """Read, check and tokenize the job's data, or take the result from the cache."""
    data, seed = config.data, _seed(config)
    train_files, val_files = (_identified(names, config) for names in find_files(data))
    tokenizer = _tokenizer(config, rehearsal)
    if tokenizer is None and not train_files:
        data = data.model_copy(update={"truncation": "left", "filter_overlong_prompts": False})
    loader = _PromptLoader(config, data, tokenizer)
    # The validation set is the smaller, so a fault in it shows before the long work.
    if val_files:
        val, val_summary = loader.from_files(val_files, data.val_max_samples)
    else:
        rows = [] if train_files else starter.val_rows(config, seed)
        val, val_summary = loader.from_rows(rows, data.val_max_samples)
    if train_files:
        train, train_summary = loader.from_files(train_files, data.train_max_samples)
    else:
        train, train_summary = loader.from_rows(starter.train_rows(config, seed), data.train_max_samples)
    _report_dropped(len(train), train_summary, data, "data.train_files")
    _report_dropped(len(val), val_summary, data, "data.val_files")
    key = "train_batch_size" if data.train_batch_size >= round_size(config) else "gen_batch_size"
    if len(train) < getattr(data, key) and not config.trainer.val_only:
        raise InputError(
            f"data.{key} is {getattr(data, key)}, but there are only {len(train)} prompts to "
            f"train on in {', '.join(data.train_files) or 'the starter task'}."
        )
    return PromptSets(train, val, tokenizer, train_summary, val_summary)


@dataclass(frozen=True)
class StepPrompts:
    """The prompts that one step may draw, a round of generation at a time."""

    pool: Sequence[Prompt]
    config: Config
    drawn_before: int  # prompts, by the run's earlier steps

    def of_round(self, number: int) -> list[Prompt]:
        """The prompts of the step's round with this number, counted from 0."""
        return [
            self.pool[index] for index in batch_at(len(self.pool), self.config, self._first_round + number)
        ]

    def first_batch(self) -> list[Prompt]:
        """The prompts that the step trains on unless dynamic sampling filters some out."""
        size = self.config.data.train_batch_size
        rounds = range(math.ceil(size / round_size(self.config)))
        return [prompt for number in rounds for prompt in self.of_round(number)][:size]

    @property
    def epoch(self) -> int:
        return self._first_round // (len(self.pool) // round_size(self.config))

    @property
    def _first_round(self) -> int:
        return math.ceil(self.drawn_before / round_size(self.config))


def batch_at(count: int, config: Config, number: int) -> list[int]:
    """Which of ``count`` prompts a run's zero-based round of generation takes.

    Without dynamic sampling, a round is a step. An epoch drops its last, short batch.
    """
    size = round_size(config)
    epoch, batch = divmod(number, count // size)
    order = _shuffled(count, f"epoch {epoch} {_seed(config)}") if config.data.shuffle else range(count)
    return list(order[batch * size : (batch + 1) * size])


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: str) -> Sequence[int]:
    return array("q", random.Random(seed).sample(range(count), count))


def _seed(config: Config) -> int:
    return config.trainer.seed if config.data.seed is None else config.data.seed


def _identified(names: list[str], config: Config) -> list[tuple[str, str]]:
    """Each file's name and digest. Its first row is checked first, which shows most faults at once."""
    for name in names:
        next(read_rows([name], config))
    return [(name, file_digest(name)) for name in names]


def _tokenizer(config: Config, rehearsal: Rehearsal) -> PreTrainedTokenizerBase | None:
    """The actor's tokenizer. Under random weights it is None if none that fits is on this machine."""
    model = config.actor_rollout_ref.model
    tokenizer = local_tokenizer(model) if rehearsal.random_weights else load_tokenizer(model)
    vocab = model.override_config.get("vocab_size")
    if (
        rehearsal.random_weights
        and tokenizer is not None
        and isinstance(vocab, int)
        and vocab < len(tokenizer)
    ):
        tokenizer = None  # a shrunken preset must run whether or not its tokenizer happens to be cached
    if tokenizer is None:
        log.warning(
            "No tokenizer on this machine fits %s, so prompts are stand-in tokens, one for %d bytes.",
            model.path,
            BYTES_PER_TOKEN,
        )
    elif not tokenizer.chat_template:
        log.warning(
            "The tokenizer of %s has no chat template, so messages are joined as plain text.", model.path
        )
    return tokenizer


@dataclass(frozen=True)
class _PromptLoader:
    """Prepares a set of prompts: in memory for the starter task, and through the cache for files."""

    config: Config
    data: Data
    tokenizer: PreTrainedTokenizerBase | None

    def from_rows(
        self, rows: Sequence[SourceExample], max_samples: int
    ) -> tuple[Sequence[Prompt], PromptSummary]:
        summary = PromptSummary()
        return list(self._prepare(rows, max_samples, summary)), summary

    def from_files(
        self, files: list[tuple[str, str]], max_samples: int
    ) -> tuple[Sequence[Prompt], PromptSummary]:
        def write(file: IO[bytes], folder: Path | None) -> MappedSequence[Prompt]:
            # Every row is checked and counted before any is sampled or tokenized.
            with tempfile.TemporaryFile(dir=folder) as spool:
                checked = read_rows([name for name, _ in files], self.config)
                rows = MappedSequence.write(spool, _with_progress(checked, "Checked {:,} rows."))
            for name, digest in files:
                if file_digest(name) != digest:
                    raise InputError(f"The data file {name} changed while it was being read.")
            summary = PromptSummary()
            return MappedSequence.write(file, self._prepare(rows, max_samples, summary), summary)

        prompts = cached(self._cache_key(files, max_samples), write)
        return prompts, prompts.note

    def _prepare(
        self, rows: Sequence[SourceExample], max_samples: int, summary: PromptSummary
    ) -> Iterator[Prompt]:
        count = max_samples if 0 < max_samples < len(rows) else len(rows)
        chosen: Iterable[SourceExample] = rows
        if count < len(rows):
            source = random.Random(f"sample {_seed(self.config)}")
            indices = source.sample(range(len(rows)), count) if self.data.shuffle else range(count)
            chosen = (rows[index] for index in indices)
        chosen = _with_progress(chosen, f"Tokenized {{:,}} of {count:,} prompts.")
        return prepare(chosen, self.tokenizer, self.data, summary)

    def _cache_key(self, files: list[tuple[str, str]], max_samples: int) -> str | None:
        """A digest of all that decides the prepared prompts, or None if that cannot be known."""
        if self.tokenizer is not None and not hasattr(self.tokenizer, "backend_tokenizer"):
            return None
        decisive = [
            files,
            self.data.model_dump(exclude=UNKEYED_SETTINGS),
            max_samples > 0 and [max_samples, self.data.shuffle, _seed(self.config)],
            self.config.reward.reward_model.enable,
            self._describe_tokenizer(),
            [sys.version, *map(version, KEYED_LIBRARIES)],
            [file_digest(str(source)) for source in sorted(Path(__file__).parent.glob("*.py"))],
        ]
        return hashlib.sha256(json.dumps(decisive, default=str).encode()).hexdigest()

    def _describe_tokenizer(self) -> list[Any]:
        if (tokenizer := self.tokenizer) is None:
            return []
        try:  # a template may write today's date, which only rendering shows
            example = render(
                [{"role": "user", "content": "1"}], tokenizer, self.data.apply_chat_template_kwargs
            )
        except Exception:  # a template is a program, and may raise anything
            example = time.strftime("%F")
        return [
            [str(type(tokenizer)), tokenizer.chat_template, tokenizer.special_tokens_map],
            [tokenizer.split_special_tokens, example, encode(["1"], tokenizer)],
            tokenizer.backend_tokenizer.to_str(),
        ]


def _with_progress(items: Iterable[T], message: str) -> Iterator[T]:
    """Print the count now and then. Only rank 0 logs, and any rank may be the one that does this work."""
    reported = time.monotonic()
    for count, item in enumerate(items):
        if time.monotonic() - reported > PROGRESS_SECONDS:
            print(message.format(count), file=sys.stderr, flush=True)
            reported = time.monotonic()
        yield item


def _report_dropped(kept: int, summary: PromptSummary, data: Data, key: str) -> None:
    if (shortest := summary.shortest_dropped) is None:
        return
    limit, dropped = data.max_prompt_length, summary.dropped
    if not kept:
        raise InputError(
            f"No prompt of {key} is left after data.filter_overlong_prompts: data.max_prompt_length is "
            f"{limit}, and the shortest ({shortest.origin}) has {len(shortest.tokens)} tokens."
        )
    log.warning(
        "Dropped %d of the %d prompts of %s for having over %d tokens.", dropped, kept + dropped, key, limit
    )
