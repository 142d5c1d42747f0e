"""Emulates rank 0 of a tensor-parallel vLLM engine, and writes down what it saw: ``JOB.json OUT.pt``."""

import sys
from collections import Counter
from pathlib import Path

from trainer.runtime.process import run_rank


def count_collectives(communicator, seen):
    """Count the calls that reach the communicator, and the bytes of their results."""

    def counted(kind, function):
        def call(*arguments):
            result = function(*arguments)
            seen.update({(kind, "calls"): 1, (kind, "bytes"): result.nbytes})
            return result

        return call

    for kind in ("all_reduce", "all_gather"):
        setattr(communicator, kind, counted(kind, getattr(communicator, kind)))


def main(events):
    import torch
    from vllm.distributed.parallel_state import get_tp_group

    from trainer.config.rehearsal import Lengths, Rehearsal
    from trainer.config.schema import Config
    from trainer.metrics import step_metrics
    from trainer.runtime.inputs import Inputs
    from trainer.runtime.rank import Rank
    from trainer.runtime.sources import step_sources
    from trainer.runtime.startup import join
    from trainer.step import Step

    config = Config.model_validate_json(Path(sys.argv[1]).read_text())
    rehearsal = Rehearsal(emulate=True, lengths=Lengths.maximum(config))
    rank = Rank(config, rehearsal, Inputs.open(config, rehearsal), join(config, emulate=True), events)
    called, steps = Counter(), []
    count_collectives(get_tp_group().device_communicator, called)
    for burst in (8, 2, 8):
        rank.configure(config.with_values({"actor_rollout_ref.rollout.decode_burst": burst}))
        called.clear()
        step = Step(rank, 1, *step_sources(rank, 1))
        step.run()
        steps.append(
            {
                "gen": step.costs["gen"],
                "called": dict(called),
                "metrics": step_metrics(step, 1.0),
                "log_probs": step.batch.columns["rollout_log_probs"],
            }
        )
    [rows] = rank.engine.llm.apply_model(lambda model: len(model.model.embed_tokens.weight))
    torch.save({"steps": steps, "embedding_rows": rows}, sys.argv[2])
    return 0


if __name__ == "__main__":
    run_rank(main)
