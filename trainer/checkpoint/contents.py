"""Which files in a checkpoint's folder a run saved, and how to remove those and nothing else."""

import os
import re
from contextlib import suppress
from pathlib import Path

MANIFEST = "checkpoint.json"
LATEST = "latest_checkpointed_iteration.txt"
MODEL_FOLDER, ADAPTER_FOLDER = "actor/huggingface", "actor/lora_adapter"

#: The names that a save uses, for folders with no list of their files: unfinished ones, and the first
#: release's.
_SAVED_NAMES = re.compile(
    rf"""{re.escape(MANIFEST)} | {re.escape(LATEST)}
    | (actor|critic)/( \.metadata(\.tmp)? | __\d+_\d+\.distcp )
    | {ADAPTER_FOLDER}/( adapter_config\.json | adapter_model\.safetensors | \.tmp[0-9A-Za-z]{{6}} )
    | {MODEL_FOLDER}/(
        model-\d{{5}}\.safetensors | model\.safetensors\.index\.json | \.tmp[0-9A-Za-z]{{6}}
        | (config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json
        | merges\.txt | tokenizer\.model | chat_template\.(jinja|json)
        | additional_chat_templates/[^/]+\.jinja
    )""",
    re.VERBOSE,
)


def sizes(folder: Path) -> dict[str, int]:
    """The size of each plain file below the folder, by relative path. Links are not followed."""
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {str(file.relative_to(folder)): file.stat().st_size for file in files if not file.is_symlink()}


def recognised(folder: Path) -> dict[str, int]:
    """Those of the folder's files whose names a save uses."""
    return {name: size for name, size in sizes(folder).items() if _SAVED_NAMES.fullmatch(name)}


def without_model(files: dict[str, int]) -> dict[str, int]:
    results = (f"{MODEL_FOLDER}/", f"{ADAPTER_FOLDER}/")
    return {name: size for name, size in files.items() if not name.startswith(results)}


def remove(folder: Path, files: dict[str, int], last: str | None = None) -> None:
    """Remove the files, then the one named ``last``, then the folders that this leaves empty.

    A file that no longer has its size is the user's edit, and stays.
    """
    for name, _ in sizes(folder).items() & files.items():
        (folder / name).unlink()
    if last:
        (folder / last).unlink()
    inside = [*files, f"{MODEL_FOLDER}/_", f"{ADAPTER_FOLDER}/_", "critic/_"]
    parents = {parent for name in inside for parent in Path(name).parents}
    for parent in sorted(parents, reverse=True):
        with suppress(OSError):
            (folder / parent).rmdir()
