import pytest

from tests.support.models import make_tokenizer
from trainer.rewards.response_text import decode_responses


def decoded(text, special, stop=()):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(special, special_tokens=True)
    tokens = tokenizer.encode(text, add_special_tokens=False)
    [result] = decode_responses([tokens], tokenizer, tokenizer.convert_tokens_to_ids(list(stop)))
    return result


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("<think>", "</think>"),
        ("<answer>", "</answer>"),
        ("<tool_call>", "</tool_call>"),
        ("<search>", "</search>"),
        ("[THINK]", "[/THINK]"),
        ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ],
)
def test_tags_reach_the_function_though_they_are_special(opening, closing):
    text = f"{opening}1 + 1 .{closing}\n2"
    assert decoded(text + "<end><pad>", [opening, closing]) == text


def test_the_tokens_that_frame_a_conversation_do_not():
    special = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|eot_id|>", "<end_of_turn>", "</assistant>"]
    assert decoded("4" + "".join(special) + "<user><assistant>2<end><pad>", special) == "42"


def test_a_stop_token_is_left_out_unless_it_is_ordinary_text():
    special = ["<|END_RESPONSE|>"]
    assert decoded("42.<|END_RESPONSE|>", special, stop=[".", *special]) == "42."
