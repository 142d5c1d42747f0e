"""Weights in either format, whole or in shards."""

import os
import zlib

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.support.models import make_model
from tests.trainer.models.folders import store_weights
from trainer.errors import InputError
from trainer.models.weights import WeightFiles


def first_rows_checksum(tensors):
    """The fingerprint that checkpoints of format version 1 store."""
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name][:1].float().numpy().tobytes(), checksum)
    return f"{checksum:08x}"


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_every_format_gives_the_same_rows_and_fingerprint(tmp_path, name, shards):
    tensors = {
        key: each.clone() for key, each in load_file(make_model(tmp_path) / "model.safetensors").items()
    }
    files = WeightFiles(str(store_weights(tmp_path, name, shards)), tied=False)
    for key, tensor in tensors.items():
        assert torch.equal(files.rows(key, tensor.shape, 3, 5), tensor[3:8])
    assert files.has_own_head()
    assert files.fingerprint() == first_rows_checksum(tensors)


def test_safetensors_are_preferred(tmp_path):
    expected = WeightFiles(str(make_model(tmp_path)), tied=False).fingerprint()
    torch.save({"lm_head.weight": torch.zeros(2, 2)}, tmp_path / "pytorch_model.bin")
    assert WeightFiles(str(tmp_path), tied=False).fingerprint() == expected


def test_a_rank_does_not_hold_the_whole_pickled_file(tmp_path):
    table = torch.nn.Parameter(torch.ones(4096, 8192))
    torch.save({"model.embed_tokens.weight": table, "lm_head.weight": table}, tmp_path / "pytorch_model.bin")
    before = psutil.Process().memory_info().rss
    files = WeightFiles(str(tmp_path), tied=True)
    rows = files.rows("lm_head.weight", table.shape, 100, 2)
    assert rows.sum() == 2 * 8192
    assert psutil.Process().memory_info().rss - before < table.nbytes / 4
    assert not files.has_own_head()


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"lm_head.weight": MakesAFolder()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="could run code"):
        WeightFiles(str(tmp_path), tied=False)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("name", "damage", "named"),
    [
        ("pytorch_model-2.bin", lambda file: file.unlink(), r"pytorch_model-2\.bin.*No such file"),
        ("pytorch_model-2.bin", lambda file: file.write_bytes(file.read_bytes()[:999]), "cut short"),
        ("pytorch_model-2.bin", lambda file: torch.save({"step": 3}, file), "names to tensors"),
        ("pytorch_model.bin.index.json", lambda file: file.write_text("{}"), "no weight_map"),
        ("pytorch_model.bin.index.json", lambda file: file.unlink(), "has no weights"),
    ],
)
def test_damaged_weights_are_refused_with_the_cause(tmp_path, name, damage, named):
    damage(store_weights(make_model(tmp_path), "pytorch_model.bin", shards=2) / name)
    with pytest.raises(InputError, match=named):
        WeightFiles(str(tmp_path), tied=False)
