"""The results as Markdown. A figure is a median, with half the range of its repeats as its spread."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from benchmarks.speed.work import MODELS, TOKENS

Results = dict[str, dict[str, Any]]
#: A kernel belongs to the first kind that lists a part of its name.
KINDS = {
    "attention": ("flash",),
    "matrix products": ("nvjet", "gemm", "cutlass", "cublas"),
    "SwiGLU": ("swiglu",),
    "norms and rotary": ("rms_norm", "rope"),
    "the head's softmax": ("_statistics", "_gradient"),
    "the optimizer": ("FusedOpti", "LpNorm", "lpnorm"),
    "copies: FSDP2's, and any emulated collectives": ("chunk_cat", "split_with_sizes", "Copy", "Memcpy DtoD"),
    "other": ("",),
}


def spread(seconds: Sequence[float]) -> str:
    return f"± {(max(seconds) - min(seconds)) / 2 / median(seconds):.1%}"


def rate(result: dict[str, Any]) -> float:
    return result.get("tokens", TOKENS) / median(result["seconds"])


def table(*rows: Sequence[object]) -> str:
    head, *body = (f"| {' | '.join(map(str, row))} |" for row in rows)
    return "\n".join([head, "|" + "---|" * len(rows[0]), *body])


def render(results: Results) -> str:
    """The tables of docs/performance.md: those of each model, and then the rest of a step."""
    parts = []
    for model, ranks in MODELS.items():
        passes = {
            name.removeprefix(f"{model} "): each
            for name, each in results.items()
            if name.startswith(f"{model} ")
        }
        if timed := [(name, each) for name, each in passes.items() if "seconds" in each]:
            rows = [
                (name, f"{rate(each):,.0f} {spread(each['seconds'])}", f"{each['peak_gib']:.1f}")
                for name, each in timed
            ]
            parts += [
                f"### {model}, rank 0 of {ranks}",
                _versions(results, model),
                table(("Pass", "Tokens/s", "Peak allocated GiB"), *rows),
            ]
            parts.append(table(("Measure", "Result"), *_ratios(passes)))
        if "kernels" in passes:
            parts.append(
                table((f"Kernel time at {passes['kernels']['setting']}", "Fraction"), *_kernels(passes))
            )
    parts += ["### The rest of a step", _versions(results, "step")]
    return "\n\n".join([*parts, table(("Measure", "Result"), *_rest(results))])


def _versions(results: Results, part: str) -> str:
    found = (each for name, each in results.items() if name.startswith(f"versions {part}"))
    return "\n".join(f"- {each['card']}: {each['versions']}" for each in found)


def _ratios(passes: Results) -> Iterator[tuple[str, str]]:
    """The rows that compare one model's passes with verl's, and with the GPU's matmul rate."""
    best = max((rate(each) for name, each in passes.items() if name.startswith("tuner update")), default=None)
    if best is None:
        return
    for setting in ("example", "expert"):
        if theirs := passes.get(f"verl update {setting}"):
            yield f"Update at the best setting ÷ verl's {setting} setting", f"{best / rate(theirs):.2f}"
    if theirs := passes.get("verl log-prob expert"):
        yield "Log-prob pass ÷ verl's expert setting", f"{rate(passes['tuner log-prob']) / rate(theirs):.2f}"
    if theirs := passes.get("verl update example"):
        ours = passes["tuner update example"]
        memory, speed = ours["peak_gib"] / theirs["peak_gib"], rate(ours) / rate(theirs)
        yield "Both at the example setting: peak memory, and speed, ÷ verl's", f"{memory:.2f}, {speed:.2f}"
    if matmul := passes.get("matmul"):
        fraction = matmul["update_flops"] * best / TOKENS / matmul["rate"]
        yield f"Best update ÷ the GPU's matmul rate ({matmul['rate'] / 1e12:.0f} TFLOP/s)", f"{fraction:.0%}"


def _kernels(passes: Results) -> Iterator[tuple[str, str]]:
    """Each kind of kernel, with its fraction of an update's kernel time."""
    seconds = dict.fromkeys(KINDS, 0.0)
    for name, took in passes["kernels"]["kernels"]:
        seconds[next(kind for kind, words in KINDS.items() if any(word in name for word in words))] += took
    return ((kind, f"{took / sum(seconds.values()):.1%}") for kind, took in seconds.items())


def _rest(results: Results) -> Iterator[tuple[str, str]]:
    """The rows on shared prompts, generation and the host's work."""
    if (on := results.get("shared prompts True")) and (off := results.get("shared prompts False")):
        rates = " against ".join(f"{rate(each):,.0f} {spread(each['seconds'])}" for each in (on, off))
        yield (
            "Actor update of grpo-7b, shared prompts on ÷ off",
            f"{rate(on) / rate(off):.2f} ({rates} tokens/s)",
        )
    if step := results.get("whole step"):
        yield "Time in a ppo-1.5b step that belongs to no phase", f"{step['outside']:.2%}"
    if poll := results.get("poll"):
        yield "One poll of NVML, of which there are up to 100 per second", f"{poll['seconds'] * 1e6:.0f} µs"
    if (one := results.get("host 1")) and (ten := results.get("host 10")):
        times = " against ".join(
            f"{median(e['seconds']) * 1e3:.0f} ms {spread(e['seconds'])}" for e in (ten, one)
        )
        ratio = median(ten["seconds"]) / median(one["seconds"])
        yield "Host time for batching and advantages at 10 times the batch", f"{ratio:.1f} times ({times})"
        yield "Host memory for the same", f"{ten['bytes'] / one['bytes']:.1f} times"
