"""Digests of the user's reward code: the reward file, and the user's own modules that it imports."""

import ast
import hashlib
import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def code_digest(file: Path) -> str:
    """A digest of the file's code that ignores its line endings."""
    return hashlib.sha256(b"\n".join(file.read_bytes().splitlines())).hexdigest()[:16]


def imported_digests(reward_file: Path) -> dict[str, str]:
    """Each module in the file's folder or the working directory that it imports, directly or not.

    The source is read and not run, so an import inside a function counts too.
    """
    digests: dict[str, str] = {}
    unread = [(reward_file, "")]
    while unread:
        for name in _imported_names(*unread.pop()):
            file = _find(name, [reward_file.parent, Path.cwd()])
            if file and name not in digests:
                digests[name] = code_digest(file)
                unread.append((file, name if file.stem == "__init__" else name.rpartition(".")[0]))
    return digests


def _find(module: str, folders: list[Path]) -> Path | None:
    stem = module.replace(".", "/")
    files = (folder / name for folder in folders for name in (f"{stem}/__init__.py", f"{stem}.py"))
    return next((file for file in files if os.access(file, os.R_OK)), None)


def _imported_names(file: Path, package: str) -> Iterator[str]:
    """The full name of everything that the file imports, and of the packages above it."""
    # A file that does not parse can only be one whose import is never reached, or is caught.
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            above = []
            if isinstance(node, ast.ImportFrom):
                above = [package.rsplit(".", node.level - 1)[0] if node.level else "", node.module or ""]
            for alias in node.names:
                parts = [part for part in ".".join([*above, alias.name]).split(".") if part]
                yield from (".".join(parts[: count + 1]) for count in range(len(parts)))
