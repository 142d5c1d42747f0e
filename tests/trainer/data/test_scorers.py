import pytest

from trainer.data.scorers import can_match, compute_score, scorer_for

MATH, DAPO = "HuggingFaceH4/MATH-500", "math_dapo"


def reward(source, response, truth):
    result = compute_score(source, response, truth, {})
    return result["score"] if isinstance(result, dict) else result


def test_every_name_that_starts_with_aime_has_dapos_scorer():
    assert scorer_for("aime") == scorer_for("aime_2025") == scorer_for("math") == scorer_for(DAPO) is not None
    assert scorer_for("AIME") is scorer_for("math500") is None


@pytest.mark.parametrize("truth", ["204", 204, 204.0])
def test_a_ground_truth_may_be_stored_as_a_number(truth):
    assert reward(MATH, r"\boxed{204}", truth) == reward("aime24", "Answer: 204", truth) == 1


@pytest.mark.parametrize(
    "piece", ["{", r"\boxed{", r"\frac", r"\sqrt", "$", " ", "9", "9/", "Answer:", r"\text{"]
)
@pytest.mark.parametrize("source", [MATH, DAPO])
def test_a_response_of_endless_repeats_is_simply_wrong(source, piece):
    """Work that grew with the square of the length would meet the tests' timeout."""
    flood = piece * 300_000
    for response in (flood, f"Answer: {flood}", rf"\boxed{{{flood}}}", rf"\boxed {flood}"):
        assert reward(source, response, "7") <= 0


def test_an_answer_is_never_evaluated():
    assert reward(MATH, r"\boxed{9^{9^{9^{9^9}}}}", "1") == 0
    assert reward(DAPO, "Answer: 9**9**9**9", "1") == -1


@pytest.mark.parametrize(
    ("source", "truth", "matches"),
    [
        (MATH, r"\left( 3, \frac{\pi}{2} \right)", True),
        (MATH, "", True),  # a few of MATH's own rows have an empty box
        (MATH, r"Add them, and get $\boxed{5}$.", False),
        (DAPO, "34", True),
        (DAPO, ["34"], False),
        (DAPO, float("nan"), False),
    ],
)
def test_which_ground_truths_can_be_matched(source, truth, matches):
    assert can_match(source, truth) == matches
