"""Finding the data files that a job names by path, by folder or by glob pattern."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NoReturn

from trainer.config.schema import Data
from trainer.data.files import FORMAT_SUFFIXES, read_records, uncompressed_name
from trainer.errors import InputError

WILDCARD = re.compile(r"[*?\[]")
#: Documentation, scripts, checksums and metadata, which lie beside shards and hold no rows.
NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|\w+sums)|(dataset_infos?|dataset_dict|state|metadata|manifest)\.json|"
    r".*\.(md|rst|txt|pdf|html|png|jpg|py|ipynb|sh|yaml|yml|toml|log|lock|crc|md5|sha\d+)",
    re.IGNORECASE,
)
SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(?P<training>train(?:ing)?)|test(?:ing)?|val(?:id|idation)?|eval(?:uation)?|dev|"
    r"h[eo]ld[-_]?out)(?:set)?(?![a-z])"
)


def find_files(data: Data) -> tuple[list[str], list[str]]:
    """The training files and the validation files, each in the order in which its rows are joined."""
    val = _expand(data.val_files, "data.val_files", lambda _, split: split == "training")
    held_out = {Path(name).expanduser().resolve() for name in val}
    train = _expand(
        data.train_files,
        "data.train_files",
        lambda file, split: split == "held out" or file.resolve() in held_out,
    )
    return train, val


def _expand(names: Sequence[str], key: str, of_other_split: Callable[[Path, str | None], bool]) -> list[str]:
    """The files that one entry of the job names, whether it is a file, a folder or a glob."""
    found = []
    for name in names:
        path = Path(name).expanduser()
        if os.path.isdir(path):  # noqa: PTH112 (Path's tests raise for a folder that may not be read)
            root, matches = path, [path]
        elif WILDCARD.search(name) and not os.path.lexists(path):
            root = Path(*takewhile(lambda part: not WILDCARD.search(part), path.parts))
            matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        else:
            found.append(name)
            continue
        shards = _shards(root, matches, f"{key}: {name}")
        others = [file for file in shards if of_other_split(file, _named_split(file.relative_to(root)))]
        if 0 < len(others) < len(shards):
            own = next(file for file in shards if file not in others)
            raise InputError(
                f"{key}: {name} mixes training and held-out data, such as {own} and {others[0]}. "
                "List the files that you mean, or give a pattern that matches only them."
            )
        found += map(str, shards)
    return found


def _shards(root: Path, matches: list[Path], subject: str) -> list[Path]:
    """The matched files that hold rows, and those in the matched folders, in natural order."""
    files = {file for match in matches for file in _files_at(match) if not _is_stray(file.relative_to(root))}
    by_stem: dict[Path, Path] = {}
    for file in sorted(files, key=_natural_order):
        plain = uncompressed_name(file)
        if plain.suffix.lower() not in FORMAT_SUFFIXES:
            raise InputError(
                f"{subject} includes {file}, which is not a .parquet, .json or .jsonl file. "
                "Convert it, or give a pattern that leaves it out."
            )
        if (twin := by_stem.setdefault(plain.with_suffix(""), file)) != file:
            raise InputError(
                f"{subject} includes both {twin} and {file}, which may hold the same rows. "
                "List the files that you mean, or give a pattern that matches only them."
            )
    shards = [file for file in by_stem.values() if next(read_records(str(file), ()), None) is not None]
    if not shards:
        raise InputError(f"{subject} has no .parquet, .json or .jsonl file with rows.")
    return shards


def _files_at(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for folder, subfolders, names in os.walk(path, onerror=_refuse_folder, followlinks=True):
        subfolders[:] = [name for name in subfolders if not _is_hidden(name)]
        yield from (Path(folder, name) for name in names)


def _refuse_folder(error: OSError) -> NoReturn:
    raise InputError(f"Cannot read the data folder {error.filename}: {error.strerror}.") from error


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_"))  # Spark and Arrow mark their own files with an underscore


def _is_stray(relative: Path) -> bool:
    return any(map(_is_hidden, relative.parts)) or NOT_DATA.fullmatch(relative.name) is not None


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    """Numbers compare by value, so that part-2 comes before part-10."""
    pieces = re.split(r"([0-9]+)", str(path))
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], str(path)


def _named_split(relative: Path) -> str | None:
    """The split that the path's last such word names."""
    words = list(SPLIT_WORD.finditer(str(relative).lower()))
    if not words:
        return None
    return "training" if words[-1]["training"] else "held out"
