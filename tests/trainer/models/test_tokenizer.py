"""A tokenizer does what its tokenizer.json says, whatever class its other files name."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from trainer.config.schema import Model
from trainer.data.tokenizer import encode, load_tokenizer

TEXTS = ["What is 12345 + 7 , then ?", "  two  spaces\n\tand a tab ", "cafe\u0301 it 's<s>Next</s> one"]


def byte_level():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return core


def sentencepiece_like():
    core = Tokenizer(models.BPE())
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return core


def words():
    core = Tokenizer(models.WordLevel())
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return core


def save(core, folder, kind, **settings):
    trainer = trainers.BpeTrainer if isinstance(core.model, models.BPE) else trainers.WordLevelTrainer
    pieces = [*TEXTS, *TEXTS[2].replace("</s>", "<s>").split("<s>")]
    core.train_from_iterator(pieces, trainer(special_tokens=["<s>", "</s>"], show_progress=False))
    core.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"model_type": kind}))
    return load_tokenizer(Model(path=str(folder)))


@pytest.mark.parametrize("make", [byte_level, sentencepiece_like, words])
@pytest.mark.parametrize(
    ("kind", "label"),
    [
        ("llama", "LlamaTokenizerFast"),
        ("qwen2", "LlamaTokenizerFast"),
        ("qwen2", "PreTrainedTokenizerFast"),
        ("qwen3", "Qwen2Tokenizer"),
        ("llama", "GPT2Tokenizer"),
        ("llama", None),
    ],
)
def test_encoding_and_decoding_follow_the_file(tmp_path, make, kind, label):
    core = make()
    settings = {"eos_token": "</s>", "add_prefix_space": True, "clean_up_tokenization_spaces": True}
    tokenizer = save(core, tmp_path, kind, tokenizer_class=label, **settings)
    expected = [each.ids for each in core.encode_batch(TEXTS)]
    assert encode(TEXTS, tokenizer) == expected
    assert tokenizer.batch_decode(expected) == core.decode_batch(expected, skip_special_tokens=False)
    assert tokenizer.get_vocab() == core.get_vocab()


@pytest.mark.parametrize(
    ("settings", "bos", "eos"),
    [
        ({"tokenizer_class": "LlamaTokenizer"}, "<s>", "</s>"),
        ({"tokenizer_class": "LlamaTokenizer", "bos_token": None}, None, "</s>"),
        ({"tokenizer_class": "GPT2Tokenizer"}, None, None),  # its defaults are not in this vocabulary
    ],
)
def test_special_tokens_that_the_files_leave_out_come_from_the_named_class(tmp_path, settings, bos, eos):
    tokenizer = save(sentencepiece_like(), tmp_path, "llama", **settings)
    assert (tokenizer.bos_token, tokenizer.eos_token) == (bos, eos)
