"""One rank that puts an engine through its cycle and writes down what it saw: ``JOB.json OUT.pt``.

It runs in a process of its own, because vLLM patches torch.
"""

import shutil
import sys
import weakref
from pathlib import Path

import psutil

from trainer.runtime.process import run_rank


def unlink_own_segments():
    """vLLM's CPU build gives them a fixed name, so one that is left behind stops the next run."""
    for mapping in psutil.Process().memory_maps():
        if "-cpushm_" in mapping.path:
            Path(mapping.path).unlink(missing_ok=True)


def watch_vllm(engine, rollout):
    """Generate greedily in a crowd, and then from one prompt, while counting the scheduler's work."""
    import numpy as np

    from trainer.config.schema import Sampling
    from trainer.rollout.engine import GenerationRequest

    scheduler, plans = engine.llm.llm_engine.engine_core.engine_core.scheduler, []
    schedule = scheduler.schedule
    scheduler.schedule = lambda *args: plans.append(schedule(*args)) or plans[-1]

    def generate(prompts, length, stops):
        requests = [
            GenerationRequest(p, length, frozenset(s), 0) for p, s in zip(prompts, stops, strict=True)
        ]
        return engine.generate(requests, Sampling(do_sample=False), rollout, lambda: None)

    source = np.random.default_rng(1)
    # The short ones are all admitted, and then outgrow their blocks together.
    prompts = [source.integers(4, 512, size=length) for length in (200, 200, 52, 50, 51, 20, 21, 22, 129)]
    whole = generate(prompts, 24, [()] * len(prompts))
    stops = [int(response.tokens[2 + 2 * index]) for index, response in enumerate(whole)]
    responses = whole + generate(prompts, 24, [(stop,) for stop in stops])
    crowded = {
        "tokens": [response.tokens.tolist() for response in responses],
        "log_probs": [response.log_probs.tolist() for response in responses],
        "stops": stops,
        "calls": len(plans),
        "preemptions": sum(len(plan.preempted_req_ids) for plan in plans),
    }
    plans.clear()
    generate([source.integers(4, 512, size=100)] * 4, 1, [()] * 4)
    del scheduler.schedule
    computed = sum(plan.total_num_scheduled_tokens for plan in plans)
    return {"crowded": crowded, "tokens_for_four_equal_prompts_of_100": computed}


def limits_of(engine):
    built = engine.llm.llm_engine.vllm_config
    return {
        "max_num_seqs": built.scheduler_config.max_num_seqs,
        "max_num_batched_tokens": built.scheduler_config.max_num_batched_tokens,
        "gpu_memory_utilization": built.cache_config.gpu_memory_utilization,
    }


def watch_children(rank):
    """Look at an engine's own processes, and send them the signal that asks a whole job to stop."""
    children = [psutil.Process(pid) for pid in rank.engine.processes]
    family = psutil.Process().children(recursive=True)
    sockets = [each for process in family for each in process.net_connections()]
    rank.meter.sampler.reset()
    rank.meter.sampler.poll()
    seen = {
        "children": {process.pid: process.create_time() for process in family},
        "listening": {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN},
        "resident": [process.memory_info().rss for process in (psutil.Process(), *children)],
        "measured_resident": rank.meter.sampler.host_peak,
    }
    for child in children:
        child.terminate()
    return seen


def exhaust_sglang(engine):
    """Have the scheduler allocate more than any machine has, and return what the rank makes of it."""
    import torch

    from trainer.errors import RunError
    from trainer.rollout.sglang_weights import WeightPiece
    from trainer.telemetry.events import failure_kind

    def weights():
        engine._hand_over([WeightPiece("model.norm.weight", (1 << 50,), torch.uint8, 0, 1)])
        yield from ()

    try:
        engine.load(weights())
    except RunError as error:
        shutil.rmtree(engine._folder.path)  # after a failure, that is the launcher's job
        return failure_kind(error), str(error)


def main(events):
    import numpy as np
    import torch

    from trainer.batching.batch import Batch, Trajectory
    from trainer.config.keys import ROLLOUT
    from trainer.config.rehearsal import Rehearsal
    from trainer.config.schema import Config, Sampling
    from trainer.errors import RunError
    from trainer.metrics import step_metrics
    from trainer.rewards.scoring import RandomScorer
    from trainer.rollout.engine import GenerationRequest
    from trainer.runtime.inputs import Inputs
    from trainer.runtime.rank import Rank
    from trainer.runtime.sources import step_sources
    from trainer.runtime.startup import join
    from trainer.step import Step

    config = Config.model_validate_json(Path(sys.argv[1]).read_text())
    world = join(config)
    rank = Rank(config, Rehearsal(), Inputs.open(config, Rehearsal()), world, events)
    unlink_own_segments()
    engine, rollout, seen = rank.engine, config.actor_rollout_ref.rollout, {}
    source = np.random.default_rng(0)
    # Long enough to fill blocks of the prefix cache, and to need several chunks of prefill
    prompts = [source.integers(4, 512, size=length) for length in (1, 9, 40, 70, 150, 150, 33, 200)]
    wanted = [1, 2, 24, 7, 16, 3, 24, 11]

    def generate(sampling=rollout, stop=frozenset(), seed=0):
        requests = [
            GenerationRequest(p, n, stop, seed + i)
            for i, (p, n) in enumerate(zip(prompts, wanted, strict=True))
        ]
        return engine.generate(requests, sampling, rollout, lambda: None)

    def held(responses):
        """This rank's share of these responses, as a step about to score them."""
        rows = [Trajectory(i, prompts[i], responses[i]) for i in range(world.rank, len(prompts), world.size)]
        step = Step(rank, 1, *step_sources(rank, 1))
        step.batch = Batch(rows, 1, np.array([len(each) for each in responses]))
        return step

    def gap(responses):
        """The mean distance between the engine's log-probs and the trainer's."""
        step = held([each.tokens for each in responses])
        step.old_log_prob()
        own = zip(step.batch.rows, step.batch.columns["old_log_probs"], strict=True)
        total = sum(np.abs(lp[: len(r.response)].numpy() - responses[r.id].log_probs).sum() for r, lp in own)
        return float(world.sum(torch.tensor(total))) / sum(wanted)

    def used():
        torch.cuda.empty_cache()
        return rank.meter.gpu.used() / 2**30

    first_weights = [(name, tensor.clone()) for name, tensor in rank.actor_weights()]
    engine.load(rank.actor_weights())
    engine.recorder.restart()
    responses = generate()
    seen["activity"] = engine.recorder.take()
    if engine.processes:
        seen |= watch_children(rank)
    seen["wanted"], seen["lengths"] = wanted, [len(each.tokens) for each in responses]
    seen["sampled"] = [each.tokens.tolist() for each in responses]
    seen["other_seed"] = [each.tokens.tolist() for each in generate(seed=100)]
    seen["greedy"] = [
        [each.tokens.tolist() for each in generate(Sampling(do_sample=False), seed=s)] for s in (0, 50)
    ]
    seen["top_one"] = [each.tokens.tolist() for each in generate(Sampling(top_k=1))]
    seen["narrow_p"] = [each.tokens.tolist() for each in generate(Sampling(top_p=1e-4))]
    seen["stopped"] = [each.tokens.tolist() for each in generate(stop=frozenset(range(0, 512, 4)))]
    seen["nothing"] = engine.generate([], rollout, rollout, lambda: None)
    if rollout.name == "vllm":
        seen |= watch_vllm(engine, rollout)
    awake = used() if rank.meter.gpu else None
    engine.sleep()
    seen["freed_gib"] = awake - used() if rank.meter.gpu else None
    seen["gap_at_start"] = gap(responses)

    # One update on responses that are the same under every layout
    step = held([source.integers(4, 512, size=length) for length in wanted])
    step.run_phase("values")
    step.scores = RandomScorer(seed=0).draw(step.prompts, step.batch)
    for phase in ("adv", "update_critic", "update_actor"):
        step.run_phase(phase)
    seen["fixed_update"] = step.metrics
    seen["moments"] = {
        f"{role}.{name}": moment.full_tensor().to("cpu", copy=True)
        for role in ("actor", "critic")
        for name, moment in rank.roles[role].optimizer.moments.items()
        if name.endswith("exp_avg")
    }

    for name, weights in (
        ("gap_when_stale", iter(first_weights)),
        ("gap_after_update", rank.actor_weights()),
    ):
        engine.load(weights)
        responses = generate()
        engine.sleep()
        seen[name] = gap(responses)

    step = Step(rank, 2, *step_sources(rank, 2))
    step.run()
    seen["step"] = step_metrics(step, 1.0)
    if rollout.name == "vllm":
        from vllm.distributed.parallel_state import get_tp_group

        seen["limits"] = limits_of(engine)
        first_model, engines = weakref.ref(engine.llm.apply_model(lambda model: model)[0]), []
        del step, engine
        smaller = {f"{ROLLOUT}.max_num_seqs": 4, f"{ROLLOUT}.tensor_model_parallel_size": 1}
        for settings in (config.with_values(smaller), config):
            rank.configure(settings)
            unlink_own_segments()
            built = limits_of(rank.engine)["max_num_seqs"], get_tp_group().world_size
            engines.append((built, rank.meter.gpu and used()))
        engine = rank.engine
        engine.load(rank.actor_weights())
        responses = generate()
        engine.sleep()
        seen["replaced"] = {"engines": engines, "gap": gap(responses), "first_is_gone": first_model() is None}
        try:
            engine.load(pair for pair in first_weights if pair[0] != "model.norm.weight")
        except RunError as error:
            seen["missed_weight"] = str(error)
    if rollout.name == "sglang" and world.size == 1:  # a pair's engine is left running, to end with its rank
        seen["exhausted"] = exhaust_sglang(engine)
    if world.rank == 0:
        torch.save(seen, sys.argv[2])
    world.barrier()
    return 0


if __name__ == "__main__":
    run_rank(main)
