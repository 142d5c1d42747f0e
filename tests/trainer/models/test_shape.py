"""What is known of a model from its config alone."""

import pytest

from trainer.config.schema import Model
from trainer.errors import InputError
from trainer.pretrained.model_config import position_limit

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize(
    ("path", "overrides", "limit"),
    [
        ("qwen3-8b", {}, 40960),
        ("Qwen/Qwen3-8B", {"max_position_embeddings": 65536}, 65536),
        ("qwen3-8b", {"rope_scaling": YARN}, 40960),
        ("qwen3-8b", {"rope_scaling": YARN, "max_position_embeddings": 131072}, 131072),
        ("qwen3-8b", {"rope_parameters": YARN | {"factor": 2.0}, "max_position_embeddings": 131072}, 65536),
        ("qwen3-8b", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, 81920),
        ("llama-3.1-8b", {}, 131072),
        ("qwen3-8b", {"max_position_embeddings": None}, None),
    ],
)
def test_the_position_limit_follows_overrides_and_rotary_scaling(path, overrides, limit):
    assert position_limit(Model(path=path, override_config=overrides)) == limit


def test_a_position_limit_that_is_no_number_is_refused():
    with pytest.raises(InputError, match="max_position_embeddings"):
        position_limit(Model(path="qwen3-8b", override_config={"max_position_embeddings": "32k"}))
