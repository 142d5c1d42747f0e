"""Several decode steps for each call of vLLM's scheduler, through its ``scheduler_cls`` and ``worker_cls``.

A small model decodes a token faster than vLLM's Python can schedule the next. So the scheduler reserves cache
for a whole burst, the worker runs the burst's steps back to back, and the scheduler then takes all their
tokens at once. It drops those past a stop, as it does for speculative decoding.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm.platforms import current_platform
from vllm.v1.core.sched.output import CachedRequestData, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

if current_platform.is_cpu():  # importing this worker replaces parts of torch.cuda
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker


@dataclass
class Burst(SchedulerOutput):  # type: ignore[misc]
    """A scheduled step, and the decode steps of the same requests that follow it."""

    following: list[SchedulerOutput] = field(default_factory=list)


class BurstScheduler(Scheduler):  # type: ignore[misc]
    """Plans bursts from its own state alone, so that the ranks of an engine plan the same ones."""

    def set_burst(self, steps: int) -> None:
        """Plan bursts of this length from now on. Nothing else in the engine depends on it."""
        self.num_lookahead_tokens = steps - 1

    def schedule(self, *args: Any, **kwargs: Any) -> Burst:
        first = super().schedule(*args, **kwargs)
        requests = [self.requests[name] for name in first.num_scheduled_tokens]
        if not requests or any(request.is_prefill_chunk for request in requests):
            return Burst(**vars(first))
        computed = np.array([request.num_computed_tokens for request in requests])
        generated = np.array([request.num_output_tokens + 1 for request in requests])
        # Only the model's length ends a burst early. ``max_tokens`` is treated like a stop token, which
        # nobody can foresee, so that forced lengths cost what real ones do.
        steps = min(self.num_lookahead_tokens, self.max_model_len - 1 - int(computed.max()))
        decode = replace(
            SchedulerOutput.make_empty(),
            num_scheduled_tokens=dict.fromkeys(first.num_scheduled_tokens, 1),
            total_num_scheduled_tokens=len(requests),
            num_common_prefix_blocks=[0] * len(first.num_common_prefix_blocks),
        )
        cached = replace(
            CachedRequestData.make_empty(),
            req_ids=list(first.num_scheduled_tokens),
            new_block_ids=[None] * len(requests),
        )
        progress = [
            replace(
                cached,
                num_computed_tokens=(computed + step).tolist(),
                num_output_tokens=(generated + step).tolist(),
            )
            for step in range(steps)
        ]
        return Burst(
            **vars(first), following=[replace(decode, scheduled_cached_reqs=each) for each in progress]
        )

    def update_from_output(self, burst: Burst, output: ModelRunnerOutput) -> Any:
        outputs = super().update_from_output(burst, output)
        # A request that has stopped is gone by now, so what it computed past its stop is never cached.
        for name in burst.num_scheduled_tokens.keys() & self.requests.keys():
            self.requests[name].num_computed_tokens += len(burst.following)
        return outputs

    def _update_request_with_output(self, request: Any, tokens: list[int], **kwargs: Any) -> Any:
        """vLLM checks each token for a stop, while the GPU waits. Mostly, only the last one can be one."""
        room = min(request.max_tokens - request.num_output_tokens, self.max_model_len - request.num_tokens)
        if len(tokens) > room or not request.sampling_params.all_stop_token_ids.isdisjoint(tokens[:-1]):
            return super()._update_request_with_output(request, tokens, **kwargs)
        request.append_output_token_ids(tokens[:-1])
        _, stopped = super()._update_request_with_output(request, tokens[-1:], **kwargs)
        return tokens, stopped


class BurstWorker(Worker):  # type: ignore[misc]
    """Runs a burst as if it were one step that sampled several tokens for each request.

    It keeps the log-probs as arrays, because vLLM would build Python objects for every token.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._following: list[SchedulerOutput] = []
        self._log_probs: defaultdict[str, list[NDArray[np.float32]]] = defaultdict(list)

    def execute_model(self, step: SchedulerOutput) -> Any:
        self._following = step.following if isinstance(step, Burst) else []  # vLLM's warm-up makes its own
        return super().execute_model(step)

    def sample_tokens(self, grammar: Any) -> ModelRunnerOutput:
        running, done = super().sample_tokens(grammar), []
        for step in self._following:
            # The GPU gets the next step before the host waits for this one. Two is what vLLM's buffers allow.
            super().execute_model(step)
            running, previous = super().sample_tokens(None), running
            done.append(_finished(previous))
        return self._merged([*done, _finished(running)])

    def take_log_probs(self) -> dict[str, NDArray[np.float32]]:
        """Each request's log-probs since the last call, with those of any tokens past its stop."""
        taken = {name: np.concatenate(pieces) for name, pieces in self._log_probs.items()}
        self._log_probs.clear()
        return taken

    def _merged(self, outputs: list[ModelRunnerOutput]) -> ModelRunnerOutput:
        first, columns = outputs[0], []
        for output in outputs:
            rows = [output.req_id_to_index[name] for name in first.req_ids]
            if output.logprobs is not None:
                columns.append(output.logprobs.logprobs[rows, 0])
            if output is not first:
                for tokens, row in zip(first.sampled_token_ids, rows, strict=True):
                    tokens += output.sampled_token_ids[row]
        if columns:
            for name, tokens, row in zip(
                first.req_ids, first.sampled_token_ids, np.stack(columns, 1), strict=True
            ):
                if tokens:  # a request in the middle of its prompt samples nothing
                    self._log_probs[name].append(row)
        first.logprobs = None
        return first


def _finished(output: Any) -> ModelRunnerOutput:
    return output.get_output() if isinstance(output, AsyncModelRunnerOutput) else output
