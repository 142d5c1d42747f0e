"""Models in the Hugging Face hub's cache. The hub is asked only when a file may be missing."""

import json
import os
import sys
import tempfile
import zlib
from collections.abc import Sequence, Set
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from trainer.errors import InputError, RunError
from trainer.pretrained import files
from trainer.pretrained.files import Part
from trainer.system.files import replace_file

#: How long the hub may take to list a model's files. The client has its own timeouts for each file.
TIMEOUT_SECONDS = 20.0
#: The folder, beside a model's snapshots, in which the names of each snapshot's files are recorded.
LISTINGS = "tuner_listings"


def download(hub_id: str, parts: Sequence[Part]) -> Path:
    """The cached folder that holds these parts of a model, after downloading whatever it lacks."""
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        if folder := cached_folder(hub_id, parts):
            return folder
        raise InputError("HF_HUB_OFFLINE is set, and the cache does not hold all its files.")
    if folder := _whole_snapshot(hub_id, parts):
        return folder
    # The lock is on this node's own disk, since those of a shared file system may have no effect.
    name = f"tuner-download-{os.getuid()}-{zlib.crc32(bytes(_storage(hub_id))):08x}.lock"
    with FileLock(Path(tempfile.gettempdir(), name)):
        return _whole_snapshot(hub_id, parts) or _complete(hub_id, parts)


def cached_folder(hub_id: str, parts: Sequence[Part]) -> Path | None:
    """The cached folder, unless it is known to lack a file of these parts. The hub is never asked."""
    folder = _snapshot(hub_id)
    if folder is None or _missing(folder, _listing(hub_id, folder) or files.names_in(folder), parts):
        return None
    return folder


def _storage(hub_id: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{hub_id.replace('/', '--')}"


def _snapshot(hub_id: str) -> Path | None:
    """The folder of the cached revision, which may hold only some of the model's files."""
    try:
        commit = (_storage(hub_id) / "refs/main").read_text().strip()
    except OSError:
        return None
    folder = _storage(hub_id) / "snapshots" / commit
    return folder if commit and folder.is_dir() else None


def _whole_snapshot(hub_id: str, parts: Sequence[Part]) -> Path | None:
    """The cached folder, if it has every file that these parts are known or likely to include."""
    folder = _snapshot(hub_id)
    if folder is None or _missing(folder, _listing(hub_id, folder) or _likely_names(hub_id, folder), parts):
        return None
    return folder


def _missing(folder: Path, names: Set[str], parts: Sequence[Part]) -> list[str]:
    return sorted({name for part in parts for name in part(folder, names) if not (folder / name).is_file()})


def _listing(hub_id: str, folder: Path) -> set[str] | None:
    """The names of all the files that the hub has for this snapshot, if a download recorded them."""
    import huggingface_hub

    with suppress(OSError, ValueError):
        return set(json.loads((_storage(hub_id) / LISTINGS / f"{folder.name}.json").read_text()))
    with suppress(Exception):  # only newer clients keep such a record, and only of their own downloads
        return {file.path for file in huggingface_hub.get_cached_repo_tree(hub_id, revision=folder.name)}
    return None


def _likely_names(hub_id: str, folder: Path) -> set[str]:
    """Guess the files of a snapshot with no listing: those it has, and the usual ones that affect a run."""
    from huggingface_hub import try_to_load_from_cache

    names = files.names_in(folder) | {files.CONFIG, files.TOKENIZER, files.TOKENIZER_CONFIG}
    if names.isdisjoint(files.WEIGHT_FILES):
        names.add("model.safetensors")
    settings = files.optional_fields(folder / files.TOKENIZER_CONFIG)
    classes = files.optional_fields(folder / files.CONFIG).get("architectures")
    expected = {
        files.GENERATION_CONFIG: "ForCausalLM" in str(classes),
        files.CHAT_TEMPLATE: "chat_template" not in settings,
        "special_tokens_map.json": "eos_token" not in settings,
    }
    # The client answers None unless it has the file, or has learnt that the hub does not.
    return names | {
        name for name in expected if expected[name] and try_to_load_from_cache(hub_id, name) is None
    }


def _complete(hub_id: str, parts: Sequence[Part]) -> Path:
    """Download what these parts lack of the hub's newest revision, and make that the cached one."""
    from huggingface_hub import HfApi, hf_hub_download

    from trainer.pretrained.progress import file_progress

    info = HfApi().model_info(hub_id, timeout=TIMEOUT_SECONDS)
    commit, names = str(info.sha), {file.rfilename for file in info.siblings or ()}
    if not commit.isalnum():
        raise InputError(f"The hub answered with the revision {commit!r}, which is no commit.")
    storage = _storage(hub_id)
    folder = storage / "snapshots" / commit
    folder.mkdir(parents=True, exist_ok=True)
    _record(storage / LISTINGS / f"{commit}.json", json.dumps(sorted(names)))
    while missing := _missing(folder, names, parts):
        print(f"Downloading {hub_id}: {', '.join(missing)}.", file=sys.stderr, flush=True)
        for name in missing:
            hf_hub_download(hub_id, name, revision=commit, tqdm_class=file_progress(name))
            (folder / name).stat()  # a mirror that served another revision would otherwise be asked for ever
    _record(storage / "refs/main", commit)
    return folder


def _record(file: Path, text: str) -> None:
    """Write the file if the cache is writable. If it is not, the hub is asked again at each start."""
    with suppress(OSError, RunError):
        file.parent.mkdir(exist_ok=True)
        replace_file(file, text)
