"""How many GPU-seconds each sampler needs to come within 2% of the best config: a replay.

    python -m benchmarks.replay record benchmarks/jobs/ppo-1.5b.yaml table.json [key=value ...]   # on a GPU
    python -m benchmarks.replay replay table.json                                                 # anywhere

``record`` measures each phase over a small grid, all phases at once, and resumes if it is stopped.
``replay`` runs the tuner's proposer, plain TPE and random search against that table. All three begin with
the job's own settings, keep their workers warm, pay for a start after a failure or a new engine, and are
stopped as soon as they are within 2%. Only the tuner reuses phases and avoids restarts: that is its method.
"""

import argparse
import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import optuna
from pydantic import BaseModel

from trainer.config.load import load_job
from trainer.config.rehearsal import Lengths, Rehearsal
from trainer.config.roles import BATCHING_KEYS, UPDATES
from trainer.config.rules import checked_shapes
from trainer.config.schema import Config
from trainer.files import replace_file
from trainer.rollout.settings import engine_settings
from tuner.estimate.memory import MemoryModel
from tuner.records import Hardware, Knobs
from tuner.search.bench import Pool
from tuner.search.costs import Costs
from tuner.search.describe import find_hardware
from tuner.search.evidence import MARGIN, MAX_RETRIES, Evidence, Limits
from tuner.search.proposer import Proposer
from tuner.search.settings import merged
from tuner.space.definition import Choice, Definition, Settings
from tuner.space.knobs import ENGINE_PHASES, KEYS
from tuner.space.ranges import Ranges
from tuner.space.space import Space
from tuner.trials.pool import WorkerPool
from tuner.trials.protocol import Outcome, PhaseResult, Request

WITHIN, NOISE, SEEDS, MAX_TRIALS = 0.02, 0.005, 20, 200


class Table(BaseModel):
    job: Config
    hardware: Hardware
    shares: list[float]  # of the card, for the engine
    results: dict[str, PhaseResult | None] = {}  # None: it does not fit the card
    estimated: list[str] = []  # of those that do not fit: judged by the corrected memory model, not run
    starts: list[float] = []
    wall_seconds: float = 0.0  # of all requests, less their starts

    def space(self) -> Space:
        choices: dict[str, Choice] = {KEYS["gen", "gpu_memory_utilization"]: tuple(self.shares)}
        for phase in BATCHING_KEYS:
            grid = (2048, 4096, 8192, 12288, 16384, 32768) if phase in UPDATES else (2048, 8192, 32768, 65536)
            choices[KEYS[phase, "limit"]] = grid
        for phase in UPDATES:
            choices |= {KEYS[phase, "checkpointing"]: (False, True), KEYS[phase, "share"]: (0.0, 1.0)}
        shapes = checked_shapes(self.job)
        return Space(Definition("replay", choices=choices), Ranges(self.job, shapes, self.job.world_size > 1))


def cell(space: Space, phase: str, knobs: Knobs) -> str:
    return " ".join([phase, *(f"{key}={value}" for key, value in space.inputs(phase, knobs))])


def settings(space: Space, phase: str) -> list[Knobs]:
    """Each distinct setting of a phase, as the keys that it chooses. The job's own comes first."""
    keys = space.owned("gen" if phase in ENGINE_PHASES else phase)
    grid = merged([space.own], *([{key: value} for value in space.values[key]] for key in keys))
    cells = {cell(space, phase, knobs): knobs for knobs in [space.own, *grid]}
    return [{key: knobs[key] for key in keys} for knobs in cells.values()]


def record(table: Table, file: Path, pool: Pool) -> None:
    """Nothing is withheld, and a setting's measured need decides later whether it leaves the headroom."""
    space, card = table.space(), table.hardware.card_gib or math.inf
    model = MemoryModel(space.ranges.shapes, card)
    rehearsal = Rehearsal(
        random_weights=True,
        emulate=space.ranges.emulated,
        gpu_memory_gib=table.hardware.card_gib,
        lengths=Lengths.typical(table.job),
    )
    knobs, engine = space.own, None
    while pending := dict(_pending(table, space, model, knobs)):
        for setting in pending.values():
            knobs = knobs | setting
        config, began = space.config(knobs), time.monotonic()
        request = Request(kind="trial", config=config, rehearsal=rehearsal, phases=tuple(pending))
        outcome = pool.run(request, file.with_suffix(".log"))
        if outcome.status not in ("ok", "oom"):
            raise SystemExit(f"{outcome.status} in {outcome.failed_phase}: {outcome.cause}")
        for phase, result in (outcome.steps[0] if outcome.steps else {}).items():
            table.results[cell(space, phase, knobs)] = result
            if result.need_gib is not None:
                model.observe(config, phase, result.need_gib)
        if outcome.status == "oom":
            for phase in [outcome.failed_phase] if outcome.failed_phase in BATCHING_KEYS else ENGINE_PHASES:
                table.results[cell(space, phase or "", knobs)] = None
            knobs = space.own
        if engine != engine_settings(config):
            table.starts.append(outcome.start_seconds)
        engine = engine_settings(config) if outcome.status == "ok" else None
        table.wall_seconds += max(0.0, time.monotonic() - began - outcome.start_seconds)
        replace_file(file, table.model_dump_json(indent=1))
        print(f"{len(table.results)} cells after {table.wall_seconds + sum(table.starts):.0f} s", flush=True)
    replace_file(file, table.model_dump_json(indent=1))


def _pending(table: Table, space: Space, model: MemoryModel, knobs: Knobs) -> Iterator[tuple[str, Knobs]]:
    """For each phase, its next setting that is not in the table. An OOM would cost a restart."""
    for phase in space.phases:
        for setting in settings(space, phase):
            name, config = cell(space, phase, knobs | setting), space.config(knobs | setting)
            if name in table.results:
                continue
            needs = model.phases(config)
            need = max(
                needs[each].need_gib for each in (ENGINE_PHASES if phase in ENGINE_PHASES else [phase])
            )
            starved = phase in ENGINE_PHASES and model.engine_problem(config)
            if not starved and need <= model.card_gib * (1 - MARGIN):
                yield phase, setting
                break
            table.results[name] = None
            table.estimated.append(name)


def pool_generation(table: Table, space: Space) -> Table:
    """Engines that do the same work get their median time, or the luckiest of them would be the best."""
    model = MemoryModel(space.ranges.shapes, table.hardware.card_gib or math.inf)
    costs = Costs(Evidence(space, model, Limits(math.inf)), Lengths.typical(space.job))
    pooled, alike = table.model_copy(deep=True), defaultdict(list)
    for knobs in (space.own | setting for setting in settings(space, "gen")):
        if result := pooled.results[cell(space, "gen", knobs)]:
            alike[costs.generation(knobs)].append(result)
    for results in alike.values():
        seconds = statistics.median(result.seconds for result in results)
        for result in results:
            result.seconds = seconds
    return pooled


class Replay:
    """The table in the workers' place, with a meter of GPU-seconds."""

    def __init__(self, table: Table, space: Space, seed: int) -> None:
        self.table, self.space, self.seed, self.spent = table, space, seed, 0.0
        self.usable = table.hardware.usable_gib or math.inf
        self._noise = random.Random(seed)
        self._engine: object = None
        timed = {name: result.seconds * result.share for name, result in table.results.items() if result}
        generating = sum(seconds for name, seconds in timed.items() if name.split()[0] == "gen")
        self._with_warm_up = max(1.0, (table.wall_seconds - generating) / (sum(timed.values()) - generating))
        fastest = (min(self._seconds(p, space.own | s) for s in settings(space, p)) for p in space.phases)
        self.best_seconds = sum(fastest)

    def good_enough(self, knobs: Knobs) -> bool:
        return sum(self._seconds(phase, knobs) for phase in self.space.phases) <= self.best_seconds * (
            1 + WITHIN
        )

    def run(self, knobs: Knobs, phases: tuple[str, ...]) -> Outcome:
        """The first trial has the whole card, as in a search."""
        room = self.usable if self.spent else math.inf
        engine = self.space.inputs("gen", knobs)
        if phases and engine != self._engine:
            first, *restarts = self.table.starts
            self.spent += statistics.median(restarts) if self.spent and restarts else first
            self._engine = engine
        results: dict[str, PhaseResult] = {}
        for phase in phases:
            result = self.table.results[cell(self.space, phase, knobs)]
            if result is None or (result.need_gib or 0) > room:
                self._engine = None
                return Outcome(status="oom", failed_phase=phase, steps=[results])
            self.spent += result.seconds * result.share * (1 if phase == "gen" else self._with_warm_up)
            results[phase] = result.model_copy(
                update={"seconds": result.seconds * self._noise.gauss(1, NOISE)}
            )
        return Outcome(status="ok", steps=[results])

    def _seconds(self, phase: str, knobs: Knobs) -> float:
        result = self.table.results[cell(self.space, phase, knobs)]
        fits = result and (result.need_gib or 0) <= self.usable and result.retries <= MAX_RETRIES
        return result.seconds if result and fits else math.inf


def tuner_seconds(replay: Replay) -> float:
    space, card = replay.space, replay.table.hardware.card_gib or math.inf
    model = MemoryModel(space.ranges.shapes, card)
    proposer = Proposer(space, model, Lengths.typical(space.job), Limits(replay.usable), replay.seed)
    for _ in range(MAX_TRIALS):
        if not (proposal := proposer.propose(remaining=MAX_TRIALS)):
            break
        proposer.tell(proposer.score(proposal, replay.run(proposal.knobs, proposal.to_measure)))
        if (incumbent := proposer.planner.incumbent()) and replay.good_enough(incumbent.knobs):
            return replay.spent
    return math.inf


def plain_seconds(kind: str, replay: Replay) -> float:
    """One number a trial, with an OOM told as a violated constraint."""
    space, fastest = replay.space, math.inf
    sampler = optuna.samplers.TPESampler if kind == "tpe" else optuna.samplers.RandomSampler
    study = optuna.create_study(sampler=sampler(seed=replay.seed), direction="maximize")
    for number in range(MAX_TRIALS):
        knobs, trial = dict(space.own), study.ask() if number else None
        for key, values in space.values.items():
            if trial and space.active(key, knobs):
                knobs[key] = values[trial.suggest_int(key, 0, len(values) - 1)]
        outcome = replay.run(knobs, space.phases)
        seconds = sum(r.seconds for r in outcome.steps[0].values()) if outcome.status == "ok" else math.inf
        if trial:
            trial.set_constraint("fits", float(outcome.status != "ok"))
            study.tell(trial, 1 / seconds)
        if seconds < fastest and replay.good_enough(knobs):
            return replay.spent
        fastest = min(fastest, seconds) if number else fastest  # the first ran with no headroom
    return math.inf


def compare(table: Table, seeds: int = SEEDS) -> dict[str, list[float]]:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    space = table.space()
    if not all(
        cell(space, p, space.own | s) in table.results for p in space.phases for s in settings(space, p)
    ):
        raise SystemExit("The table is not complete. Run `record` again to finish it.")
    table = pool_generation(table, space)
    if Replay(table, space, 0).best_seconds == math.inf:
        raise SystemExit("Nothing in the table fits. Record a job with more offload.")
    samplers: dict[str, Callable[[Replay], float]] = {
        "tuner": tuner_seconds,
        "plain TPE": partial(plain_seconds, "tpe"),
        "random": partial(plain_seconds, "random"),
    }
    return {
        name: [run(Replay(table, space, seed)) for seed in range(seeds)] for name, run in samplers.items()
    }


def show(table: Table, spent: dict[str, list[float]]) -> None:
    ran, card = len(table.results) - len(table.estimated), table.hardware
    print(
        f"Replay of {ran} cells measured in {card.card_gib:.0f} GiB of an {card.name}; "
        f"{len(table.estimated)} more do not fit by the tuner's memory model.\n"
        "Engines that do the same work count at their median generation time.\n"
        f"{len(spent['tuner'])} seeds, {NOISE:.1%} noise, at most {MAX_TRIALS} trials.\n"
    )
    print("| Sampler | GPU-seconds to 2%, median | Least | Most | tuner ÷ this |\n|---|---|---|---|---|")
    for name, seconds in spent.items():
        median = statistics.median(seconds)
        ratio = statistics.median(spent["tuner"]) / median
        print(f"| {name} | {median:.0f} | {min(seconds):.0f} | {max(seconds):.0f} | {ratio:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    recording, replaying = commands.add_parser("record"), commands.add_parser("replay")
    recording.add_argument("job", type=Path)
    for command in (recording, replaying):
        command.add_argument("table", type=Path)
    recording.add_argument("overrides", nargs="*")
    recording.add_argument(
        "--shares", type=float, nargs="+", default=[0.1, 0.3, 0.5, 0.7], help="a start each"
    )
    recording.add_argument("--gpu-memory", type=float, default=79)
    args = parser.parse_args()
    if args.command == "replay":
        table = Table.model_validate_json(args.table.read_bytes())
        show(table, compare(table))
        return
    job = load_job(args.job, args.overrides).config
    rehearsal = Rehearsal(emulate=job.world_size > 1, gpu_memory_gib=args.gpu_memory)
    hardware = find_hardware(job, rehearsal, Settings())
    table = Table(job=job, hardware=hardware, shares=args.shares)
    if args.table.exists():
        table = Table.model_validate_json(args.table.read_bytes())
    if (table.job, table.hardware.name, table.hardware.card_gib) != (job, hardware.name, hardware.card_gib):
        raise SystemExit(f"{args.table} was begun with another job, card or --gpu-memory.")
    with WorkerPool() as pool:
        record(table, args.table, pool)


if __name__ == "__main__":
    main()
