"""Collecting a batch's responses as text on rank 0, for people to read."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from trainer.batching.batch import Batch
from trainer.data.preparation import Prompt
from trainer.rewards.response_text import decode_responses
from trainer.rewards.scoring import gather_on_first_rank
from trainer.runtime.rank import Rank
from trainer.telemetry.generations import Generation, rollout_folder, write_generations

#: What the reward function returned beside each score, by sequence id.
Details = Mapping[int, Mapping[str, float | str]]


def save_rollouts(
    rank: Rank, step: int, prompts: Sequence[Prompt], batch: Batch, scores: Tensor, details: Details
) -> None:
    """Write a step's responses into ``trainer.rollout_data_dir``, if it is set. Every rank must call it."""
    if folder := rollout_folder(rank.config.trainer):
        generations = transcribe(rank, prompts, batch, scores, details)
        if rank.world.rank == 0:
            write_generations(folder, step, generations)


def transcribe(
    rank: Rank, prompts: Sequence[Prompt], batch: Batch, scores: Tensor, details: Details
) -> list[Generation]:
    """The whole batch in order on rank 0, and nothing on the others. Every rank must call it."""
    tokenizer, responses = rank.inputs.prompts.tokenizer, [row.response.tolist() for row in batch.rows]
    if tokenizer is None:  # under random weights
        outputs = [" ".join(map(str, response)) for response in responses]
    else:
        outputs = decode_responses(responses, tokenizer, rank.inputs.stop_tokens)
    own = dict(zip(batch.ids.tolist(), zip(outputs, scores.tolist(), strict=True), strict=True))
    inputs: dict[int, str] = {}
    generations = []
    for id, (output, score) in gather_on_first_rank(rank.world, own).items():
        place, number = divmod(id, batch.n)
        prompt = prompts[place]
        if place not in inputs:
            text = (
                tokenizer.decode(list(prompt.tokens), skip_special_tokens=True) if tokenizer else prompt.text
            )
            inputs[place] = str(text)
        source, truth, extras = prompt.data_source, prompt.ground_truth, details.get(id, {})
        generations.append(Generation(place, number, source, inputs[place], output, truth, score, extras))
    return generations
