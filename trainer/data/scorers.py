"""The built-in rewards, by data source. This is loaded just as a user's reward file is."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from trainer.data.math_answers import BOX, dapo_verdict, math_answer, same_in_math

GSM8K = "openai/gsm8k"
STARTER = "starter/arithmetic"
GSM8K_TAIL = 300  # characters at the end of a response in which the answer must stand


class BuiltInScorer(NamedTuple):
    """Scores a response against a ground truth, and says which ground truths any response could match."""

    score: Callable[[str, str], float | dict[str, Any]]
    can_match: Callable[[str], bool]


def _gsm8k(response: str, truth: str) -> float:
    """Compare the number after the last ``#### ``, without its commas: verl's strict rule."""
    marked = re.findall(r"#### (-?[0-9.,]+)", response[-GSM8K_TAIL:])
    return float(bool(marked) and marked[-1].replace(",", "") == truth.strip().replace(",", ""))


def _last_number(response: str, truth: str) -> float:
    return float(re.findall(r"[0-9]+", response)[-1:] == [truth.strip().replace(",", "")])


def _math(response: str, truth: str) -> float:
    answer = math_answer(response)
    return float(answer is not None and same_in_math(answer, truth))


def _dapo(response: str, truth: str) -> dict[str, Any]:
    right, answer = dapo_verdict(response, truth)
    return {"score": 1.0 if right else -1.0, "acc": right, "pred": answer}


_MATH = BuiltInScorer(_math, lambda truth: BOX not in truth)  # with a box, it is the worked solution
_DAPO = BuiltInScorer(_dapo, lambda truth: True)
#: ``aime*`` stands for every name that starts with ``aime``.
SCORERS = {
    GSM8K: BuiltInScorer(_gsm8k, lambda truth: _gsm8k(f"#### {truth.strip()}", truth) > 0),
    **dict.fromkeys(
        ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500"), _MATH
    ),
    **dict.fromkeys(("math_dapo", "math", "math_dapo_reasoning", "aime*"), _DAPO),
    STARTER: BuiltInScorer(_last_number, lambda truth: _last_number(truth.replace(",", ""), truth) > 0),
}


def scorer_for(data_source: str) -> BuiltInScorer | None:
    return SCORERS.get("aime*" if data_source.startswith("aime") else data_source)


def compute_score(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any) -> Any:
    scorer = scorer_for(data_source)
    assert scorer is not None, "a row with no scorer is refused when the data is opened"
    return scorer.score(solution_str, _as_text(ground_truth))


def can_match(data_source: str, ground_truth: Any) -> bool:
    """Whether this source's scorer could give any response its full score."""
    scorer = scorer_for(data_source)
    is_answer = not isinstance(ground_truth, list | dict | bytes) and ground_truth == ground_truth  # not NaN
    return scorer is not None and is_answer and scorer.can_match(_as_text(ground_truth))


def _as_text(ground_truth: Any) -> str:
    is_whole = isinstance(ground_truth, float) and ground_truth.is_integer()
    return str(int(ground_truth) if is_whole else ground_truth)
