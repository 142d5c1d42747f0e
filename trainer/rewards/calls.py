"""Importing and calling a reward function, and the messages that a rank exchanges with its reward process.

The rank sends a ``Setup``, which is answered by ``Loaded``. It then sends lists of calls, each a dict of
``KEYWORDS`` or ``BATCH_KEYWORDS``, and gets a ``Started`` and later a ``CallResult`` for every call. A
``CallFailure`` may come instead of any answer.
"""

import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")
BATCH_KEYWORDS = ("data_sources", "solution_strs", "ground_truths", "extra_infos")
FILE_VARIABLE = "TRAINER_REWARD_FILE"

Call = dict[str, Any]
Function = Callable[..., Any]


@dataclass(frozen=True)
class Setup:
    """Tells a reward process which function to load, and what it may use."""

    path: Path
    name: str
    kwargs: dict[str, Any]
    max_calls: int
    cores: int  # this rank's part of the node's cores
    memory_bytes: int  # what the workers may take together
    whole_batch: bool  # the function takes ``BATCH_KEYWORDS``, each a list
    positional: bool  # it may have other names for ``KEYWORDS``, and may return a tuple
    #: If set, a call that takes this many seconds is ended, and no failed call ends the others.
    abandon_after: float | None


@dataclass(frozen=True)
class Loaded:
    """Says that the reward file has been imported."""

    final: bool = True  # otherwise the file is imported once more, and another answer follows


@dataclass(frozen=True)
class Started:
    """Says that the call with this index has begun, which starts its timeout."""

    index: int


@dataclass(frozen=True)
class ResponseScore:
    """One response's score, and the other finite numbers and the texts that the function returned for it."""

    score: float
    extras: dict[str, float] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    failure: str | None = None  # why the function gave no score, so that 0 stands in for one


@dataclass(frozen=True)
class CallResult:
    """What one call returned for each of its responses."""

    index: int
    scores: list[ResponseScore]


@dataclass(frozen=True)
class CallFailure:
    """Why the import or a call failed."""

    reason: str  # continues a sentence whose subject is the file or the function
    index: int | None = None

    @classmethod
    def of_exit(cls, wait_status: int, index: int | None = None) -> "CallFailure":
        return cls(f"ended its process with status {os.waitstatus_to_exitcode(wait_status)}", index)

    @classmethod
    def of_timeout(cls, seconds: float, index: int | None = None) -> "CallFailure":
        return cls(f"did not finish within {seconds:g} seconds (reward.timeout)", index)


def load(setup: Setup) -> Function | CallFailure:
    """Import the file, and bind the user's keyword arguments to its function."""
    sys.path += [str(setup.path.parent), str(Path.cwd())]
    os.environ[FILE_VARIABLE] = str(setup.path)
    try:
        module = import_module("trainer.rewards.user_module")
    except BaseException as error:
        return CallFailure(f"does not import: {_describe(error)}")
    function = getattr(module, setup.name, None)
    if not callable(function):
        return CallFailure(f"has no function {setup.name} (reward.custom_reward_function.name)")
    keywords, others = (BATCH_KEYWORDS, KEYWORDS) if setup.whole_batch else (KEYWORDS, BATCH_KEYWORDS)
    if clash := set(keywords).intersection(setup.kwargs):
        return CallFailure(f"gets {min(clash)} from the data, so reward_kwargs cannot set it")
    if not (mismatch := _mismatch(function, (), [*keywords, *setup.kwargs])):
        return partial(function, **setup.kwargs)
    if setup.positional and not _mismatch(function, KEYWORDS, list(setup.kwargs)):
        return lambda **call: function(*(call[name] for name in KEYWORDS), **setup.kwargs)
    names = ", ".join([*keywords, *setup.kwargs])
    reason = f"has a {setup.name} that cannot be called with {names}: {mismatch}"
    if not _mismatch(function, (), [*others, *setup.kwargs]):
        reason += f". It suits reward.reward_manager.name={'naive' if setup.whole_batch else 'batch'}"
    return CallFailure(reason)


def raised(index: int, error: BaseException) -> CallFailure:
    return CallFailure(f"raised {_describe(error)}", index)


def returned(setup: Setup, index: int, call: Call, value: Any) -> CallResult | CallFailure:
    """Check what a call returned, and keep of it what can be sent to the rank."""
    if setup.whole_batch:
        values, count = value.tolist() if hasattr(value, "tolist") else value, len(call["solution_strs"])
        if not isinstance(values, list | tuple):
            return CallFailure(f"returned a {type(value).__name__}, not a list of {count} results", index)
        if len(values) != count:
            return CallFailure(f"returned {len(values)} results for {count} responses", index)
    else:
        values = [value[0] if setup.positional and isinstance(value, tuple | list) and value else value]
    scores: list[ResponseScore] = []
    for each in values:
        if (score := _response_score(each)) is None:
            wanted = "a finite number nor a dict with one under 'score'"
            place = f" for response {len(scores) + 1}" if setup.whole_batch else ""
            return CallFailure(f"returned {each!r}{place}, which is neither {wanted}", index)
        scores.append(score)
    return CallResult(index, scores)


def _mismatch(function: Function, positional: Sequence[str], keywords: Sequence[str]) -> str | None:
    """Why the function cannot take arguments like these, if it cannot."""
    try:
        inspect.signature(function).bind(*positional, **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    return None


def _response_score(value: Any) -> ResponseScore | None:
    """None if the value holds no finite score. As in verl, a bare score is also ``acc``."""
    is_dict = isinstance(value, Mapping)
    if (score := _finite(value.get("score") if is_dict else value)) is None:
        return None
    entries = value.items() if is_dict else [("acc", score)]
    extras = {str(key): number for key, entry in entries if (number := _finite(entry)) is not None}
    texts = {str(key): str(entry) for key, entry in entries if isinstance(entry, str)}
    return ResponseScore(score, extras, texts)


def _finite(value: Any) -> float | None:
    with suppress(Exception):  # each array library has its own error for an array of several numbers
        if math.isfinite(value):
            return float(value)
    return None


def _describe(error: BaseException) -> str:
    """The error on one line, with the last place in the reward file that it passed through."""
    file = os.environ[FILE_VARIABLE]
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")
