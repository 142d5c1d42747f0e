"""What both trainers are timed on, and how. Imports neither, because each has an environment of its own."""

import json
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch

SEQUENCES, PROMPT, RESPONSE = 48, 512, 512
TOKENS = SEQUENCES * (PROMPT + RESPONSE)
#: Preset, and the ranks of which this process is the first
MODELS = {"qwen2-7b": 8, "qwen2.5-1.5b": 1}
RESULT = "result: "


def wait_for_turn() -> int:
    """All processes import at once, then take the GPU one by one. Returns how often to repeat."""
    return int(sys.stdin.readline())


def timed(call: Callable[[], object], repeats: int) -> dict[str, Any]:
    """Seconds of each call after one warm-up, and torch's allocated peak."""
    seconds = []
    for index in range(1 + repeats):
        if index == 1:
            torch.cuda.reset_peak_memory_stats()
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return {"seconds": seconds[1:], "peak_gib": torch.cuda.max_memory_allocated() / 2**30}


def report(name: str, **figures: Any) -> None:
    print(RESULT + json.dumps({"name": name, **figures}), flush=True)


def report_versions(part: str, *packages: str) -> None:
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    report(f"versions {part}", card=torch.cuda.get_device_name(), versions=versions)
