"""Time the trainer, and verl if it is given, on one GPU, and print the tables of docs/performance.md."""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks.speed.tables import Results, render
from benchmarks.speed.work import MODELS, RESULT


def commands(verl_python: str | None) -> dict[str, list[str]]:
    """The command of each part of the benchmark, by name. verl's parts need ``verl_python``."""
    ours = {f"tuner-{model}": ["passes", model] for model in MODELS} | {
        "host": ["host_scaling"],
        "step": ["whole_step"],
    }
    theirs = {
        f"verl-{model}-{how}": ["verl_passes", model, how]
        for model in MODELS
        for how in ("example", "expert")
    }
    return {
        name: [*python, "-m", f"benchmarks.speed.{module}", *arguments]
        for python, parts in (([sys.executable], ours), (shlex.split(verl_python or ""), theirs))
        for name, (module, *arguments) in parts.items()
        if python
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--verl-python", help="the command that starts a Python with verl 0.9.1")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="*", choices=list(commands("python")), help="run just these parts")
    parser.add_argument("--results", type=Path, help="a JSON file of figures, to add to or just to print")
    options = parser.parse_args()

    results: Results = (
        json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    )
    parts = {
        name: subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        for name, command in commands(options.verl_python).items()
        if options.only is None or name in options.only
    }
    for name, process in parts.items():
        print(f"Running {name}", file=sys.stderr, flush=True)
        lines = process.communicate(f"{options.repeats}\n")[0].splitlines()
        found = [json.loads(line.removeprefix(RESULT)) for line in lines if line.startswith(RESULT)]
        results |= {each.pop("name"): each for each in found}
        if options.results:
            options.results.write_text(json.dumps(results))
    print(render(results))
    failed = [name for name, process in parts.items() if process.returncode]
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
