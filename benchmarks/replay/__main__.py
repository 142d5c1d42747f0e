"""Replay recorded trials, to count the GPU-seconds that each sampler needs to come within 2% of the best.

    python -m benchmarks.replay record benchmarks/jobs/ppo-1.5b.yaml table.json [key=value ...]   # on a GPU
    python -m benchmarks.replay replay table.json                                                 # anywhere

``record`` measures each phase over a small grid, all phases at once, and resumes if it is stopped.
``replay`` runs the phase sampler, plain TPE and random search against that table. All three begin with
the job's own settings, keep their workers warm, pay for a start after a failure or a new engine, and are
stopped as soon as they are within 2%. Only the tuner reuses phases and avoids restarts: that is its method.
"""

import argparse
from pathlib import Path

from benchmarks.replay.record import record
from benchmarks.replay.samplers import MAX_TRIALS, NOISE, SEEDS, compare, rows
from benchmarks.replay.table import Table
from trainer.config.load import load_job
from trainer.config.rehearsal import Rehearsal
from tuner.space.definition import Settings
from tuner.storage.describe import find_hardware
from tuner.trials.pool import WorkerPool


def show(table: Table) -> None:
    ran, hardware = len(table.results) - len(table.estimated), table.hardware
    print(
        f"Replay of {ran} cells measured in {hardware.card_gib:.0f} GiB of an {hardware.name}; "
        f"{len(table.estimated)} more do not fit by the tuner's memory model.\n"
        f"{SEEDS} seeds, {NOISE:.1%} noise, at most {MAX_TRIALS} trials.\n"
    )
    print("\n".join(rows(compare(table))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    recording, replaying = commands.add_parser("record"), commands.add_parser("replay")
    recording.add_argument("job", type=Path)
    for command in (recording, replaying):
        command.add_argument("table", type=Path)
    recording.add_argument("overrides", nargs="*")
    recording.add_argument(
        "--utilizations",
        type=float,
        nargs="+",
        default=[0.1, 0.3, 0.5, 0.7],
        help="the values of gpu_memory_utilization, each of which takes a new engine",
    )
    recording.add_argument("--gpu-memory", type=float, default=79)
    args = parser.parse_args()
    if args.command == "replay":
        show(Table.model_validate_json(args.table.read_bytes()))
        return
    job = load_job(args.job, args.overrides).config
    rehearsal = Rehearsal(emulate=job.world_size > 1, gpu_memory_gib=args.gpu_memory)
    hardware = find_hardware(job, rehearsal, Settings())
    table = Table(job=job, hardware=hardware, shares=args.utilizations)
    if args.table.exists():
        table = Table.model_validate_json(args.table.read_bytes())
    if (table.job, table.hardware.name, table.hardware.card_gib) != (job, hardware.name, hardware.card_gib):
        raise SystemExit(f"{args.table} was begun with another job, GPU or --gpu-memory.")
    with WorkerPool() as pool:
        record(table, args.table, pool)


if __name__ == "__main__":
    main()
