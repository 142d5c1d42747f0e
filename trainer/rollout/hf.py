"""Generation with transformers, batched and with a KV cache, for CPUs and machines without vLLM."""

import copy
import inspect
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache

from trainer.config.roles import wants_cut_log_probs
from trainer.config.schema import Config, Rollout, Sampling
from trainer.models.source import ModelSource
from trainer.parallel.world import World
from trainer.rollout.engine import Engine, GenerationRequest, Response
from trainer.rollout.settings import is_greedy, temperature_of


class TransformersEngine(Engine):
    """Generates with transformers' own model.

    Each request has its own random numbers, so no batching and no layout changes its response.
    """

    def __init__(
        self, config: Config, source: ModelSource, world: World, dtype: torch.dtype, gpu_fraction: float
    ) -> None:
        device = world.device
        self._device, self._tied = device, source.shape.tied
        self._after_cut = wants_cut_log_probs(config)
        with torch.device("meta"):
            self._model = AutoModelForCausalLM.from_config(copy.deepcopy(source.config), dtype=dtype).eval()
        self._model.model.rotary_emb = source.rotary(device)
        # Renamed within transformers 5, and a name that it does not know would be ignored.
        renamed = "cache" in inspect.signature(self._model.forward).parameters
        self._cache_argument = "cache" if renamed else "past_key_values"
        self._asleep = dict(self._model.state_dict())

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        state = {name: tensor.clone() for name, tensor in weights}  # a view would keep its whole bucket
        if self._tied:
            state["lm_head.weight"] = state["model.embed_tokens.weight"]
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
        order = sorted(range(len(requests)), key=lambda index: len(requests[index].prompt))
        responses: dict[int, Response] = {}
        for start in range(0, len(order), settings.max_num_seqs):
            chosen = order[start : start + settings.max_num_seqs]
            together, waiting = [requests[index] for index in chosen], len(order) - start - len(chosen)
            decoded = self._decode(together, waiting, sampling, settings, heartbeat)
            responses |= zip(chosen, decoded, strict=True)
        return [responses[index] for index in range(len(requests))]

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
        cache = DynamicCache()
        chunk = max(1, settings.max_num_batched_tokens // len(requests))
        for start in range(0, prompts.shape[1], chunk):
            logits = self._advance(prompts[:, start : start + chunk], mask[:, : start + chunk], cache)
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
                tokens[index].append(token)
                log_probs[index].append(score)
            going = [row for row, index in enumerate(running) if not _ended(requests[index], tokens[index])]
            if not going:
                pairs = zip(tokens, log_probs, strict=True)
                return [Response(np.array(ids), np.array(each, np.float32)) for ids, each in pairs]
            if len(going) < len(running):
                kept = torch.tensor(going, device=self._device)
                cache.batch_select_indices(kept)
                running, picked, mask = [running[row] for row in going], picked[kept], mask[kept]
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            logits = self._advance(picked[:, None], mask, cache)
            heartbeat()

    def _left_padded(self, requests: list[GenerationRequest]) -> tuple[Tensor, Tensor]:
        longest = max(len(request.prompt) for request in requests)
        padded = np.stack(
            [np.pad(r.prompt, (longest - len(r.prompt), 0), constant_values=-1) for r in requests]
        )
        prompts = torch.from_numpy(padded).to(self._device)
        return prompts.clamp(min=0), (prompts >= 0).long()

    def _advance(self, tokens: Tensor, mask: Tensor, cache: DynamicCache) -> Tensor:
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        cached = {self._cache_argument: cache, "use_cache": True}
        output = self._model(tokens, mask, position_ids=positions, logits_to_keep=1, **cached)
        return output.logits[:, -1].float()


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
