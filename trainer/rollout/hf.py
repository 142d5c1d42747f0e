"""Generation with transformers, batched and with a KV cache, for CPUs and machines without vLLM."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from trainer.config.roles import wants_cut_log_probs
from trainer.config.schema import Config, Rollout, Sampling
from trainer.models.source import ModelSource
from trainer.models.stock.plain import Parts, plain_model
from trainer.parallel.world import World
from trainer.rollout.engine import Engine, GenerationRequest, Response
from trainer.rollout.settings import is_greedy, temperature_of

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


class TransformersEngine(Engine):
    """Generates with transformers' own model.

    Each request has its own random numbers, so no batching and no layout changes its response.
    """

    def __init__(
        self, config: Config, source: ModelSource, world: World, dtype: torch.dtype, gpu_fraction: float
    ) -> None:
        self._device, self._source = world.device, source
        self._after_cut = wants_cut_log_probs(config)
        # Only eager attention has every option of every family, such as a soft cap.
        self._model = plain_model(source.config, None if source.shape.fast else "eager", dtype)
        source.fill_buffers(self._model, dtype, world.device)
        # A model that cannot be packed, such as a recurrent one, may read padding, and has its own cache.
        self._pads = not source.shape.lacks("use_remove_padding")
        # Renamed within transformers 5, and a name that it does not know would be ignored.
        self._arguments = inspect.signature(self._model.forward).parameters.keys()
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in self._arguments), "")
        self._asleep = dict(self._model.state_dict())

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        state = {name: tensor.clone() for name, tensor in weights}  # a view would keep its whole bucket
        if self._source.stored_names:
            state = self._source.stored_names.from_stored(state)
        if self._source.shape.tied:
            parts = Parts.of(self._model)
            state[f"{parts.head}.weight"] = state[f"{parts.embedding}.weight"]
        self._model.load_state_dict(state, assign=True)

    def sleep(self) -> None:
        self._model.load_state_dict(self._asleep, assign=True)

    def generate(
        self,
        requests: Sequence[GenerationRequest],
        sampling: Sampling,
        settings: Rollout,
        heartbeat: Callable[[], None],
    ) -> list[Response]:
        responses: dict[int, Response] = {}
        for chosen in self._batches([len(request.prompt) for request in requests], settings.max_num_seqs):
            together, waiting = (
                [requests[index] for index in chosen],
                len(requests) - len(responses) - len(chosen),
            )
            decoded = self._decode(together, waiting, sampling, settings, heartbeat)
            responses |= zip(chosen, decoded, strict=True)
        return [responses[index] for index in range(len(requests))]

    def _batches(self, lengths: list[int], most: int) -> Iterator[list[int]]:
        """The indices of prompts that decode together. Without padding, their lengths must be equal."""
        order = sorted(range(len(lengths)), key=lengths.__getitem__)
        for _, group in groupby(order, lambda index: self._pads or lengths[index]):
            indices = list(group)
            yield from (indices[start : start + most] for start in range(0, len(indices), most))

    @torch.no_grad()
    def _decode(
        self,
        requests: list[GenerationRequest],
        waiting: int,
        sampling: Sampling,
        settings: Rollout,
        heartbeat: Callable[[], None],
    ) -> list[Response]:
        """Generate responses to these requests together, dropping each from the batch as it ends."""
        prompts, mask = self._left_padded(requests)
        cache: Any = DynamicCache() if self._pads else None
        chunk = max(1, settings.max_num_batched_tokens // len(requests)) if self._pads else prompts.shape[1]
        for start in range(0, prompts.shape[1], chunk):
            logits, cache = self._advance(prompts[:, start : start + chunk], mask[:, : start + chunk], cache)
            heartbeat()

        sources = [np.random.default_rng(request.seed) for request in requests]
        tokens: list[list[int]] = [[] for _ in requests]
        log_probs: list[list[float]] = [[] for _ in requests]
        running = list(range(len(requests)))
        while True:
            self.recorder.note(len(running), waiting, mask.numel())  # padding takes cache too
            draws = torch.tensor([sources[index].random() for index in running], device=self._device)
            picked, scores = _sample(logits, draws, sampling, self._after_cut)
            for index, token, score in zip(running, picked.tolist(), scores.tolist(), strict=True):
                if not (tokens[index] and _ended(requests[index], tokens[index])):
                    tokens[index].append(token)
                    log_probs[index].append(score)
            going = [row for row, index in enumerate(running) if not _ended(requests[index], tokens[index])]
            if not going:
                pairs = zip(tokens, log_probs, strict=True)
                return [Response(np.array(ids), np.array(each, np.float32)) for ids, each in pairs]
            if len(going) < len(running) and self._pads:
                kept = torch.tensor(going, device=self._device)
                cache.batch_select_indices(kept)
                running, picked, mask = [running[row] for row in going], picked[kept], mask[kept]
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            logits, cache = self._advance(picked[:, None], mask, cache)
            heartbeat()

    def _left_padded(self, requests: list[GenerationRequest]) -> tuple[Tensor, Tensor]:
        longest = max(len(request.prompt) for request in requests)
        padded = np.stack(
            [np.pad(r.prompt, (longest - len(r.prompt), 0), constant_values=-1) for r in requests]
        )
        prompts = torch.from_numpy(padded).to(self._device)
        return prompts.clamp(min=0), (prompts >= 0).long()

    def _advance(self, tokens: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """The logits after these tokens, and the cache. For a model that returns none, that is the tokens."""
        if rereads := isinstance(cache, Tensor):
            tokens, cache = torch.cat((cache, tokens), dim=1), None
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        inputs = {"position_ids": positions, "use_cache": not rereads, "logits_to_keep": 1}
        inputs |= {self._cache_argument: cache, "attention_mask": mask if self._pads else None}
        output = self._model(
            input_ids=tokens, **{key: inputs[key] for key in inputs.keys() & self._arguments}
        )
        return output.logits[:, -1].float(), output.get(self._cache_argument, tokens)


def _ended(request: GenerationRequest, tokens: list[int]) -> bool:
    return tokens[-1] in request.stop_tokens or len(tokens) >= request.max_tokens


def _sample(logits: Tensor, draws: Tensor, sampling: Sampling, after_cut: bool) -> tuple[Tensor, Tensor]:
    """A token for each row, by inverting the distribution at ``draws``, and its log-prob."""
    log_probs = (logits / temperature_of(sampling)).log_softmax(dim=-1)
    if is_greedy(sampling):
        picked = log_probs.argmax(dim=-1, keepdim=True)
    else:
        cumulative = _cut(log_probs.exp(), sampling).cumsum(dim=-1)
        # Drawing from (0, 1] never lands on a token of no weight.
        target = (1 - draws[:, None]).clamp(min=1e-12) * cumulative[:, -1:]
        picked = torch.searchsorted(cumulative, target).clamp(max=logits.shape[1] - 1)
        if after_cut:
            log_probs -= cumulative[:, -1:].log()
    return picked.squeeze(1), log_probs.gather(1, picked).squeeze(1)


def _cut(probs: Tensor, sampling: Sampling) -> Tensor:
    """Zero what lies outside the top k, and then outside the top p of the rest."""
    if sampling.top_k <= 0 and sampling.top_p >= 1:
        return probs
    ranked, order = probs.topk(min(sampling.top_k, probs.shape[1]) if sampling.top_k > 0 else probs.shape[1])
    outside = ranked.cumsum(dim=-1) - ranked >= sampling.top_p * ranked.sum(dim=-1, keepdim=True)
    return torch.zeros_like(probs).scatter_(1, order, ranked.masked_fill(outside, 0))
