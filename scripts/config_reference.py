"""Write the manual's tables from the code. Run ``python -m scripts.config_reference`` in a checkout."""

import json
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from trainer.config.defaults import FOLLOWS
from trainer.config.keys import FIELDS
from trainer.config.verl.differences import in_verl
from trainer.config.verl.spellings import RENAMED
from trainer.config.verl.verdicts import NO_EFFECT, UNSUPPORTED

MARKER = "<!-- The rest is written by `python -m scripts.config_reference`. -->"
_SIGNS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_TYPES = {"boolean": "true, false", "string": "text", "object": "mapping"}


def pages(docs: Path) -> dict[Path, str]:
    """Return each page's hand-written text down to the marker, followed by up-to-date tables."""
    tables = {docs / "config.md": _keys(), docs / "verl.md": _verdicts()}
    return {
        page: f"{page.read_text(encoding='utf-8').partition(MARKER)[0]}{MARKER}\n\n{text}"
        for page, text in tables.items()
    }


def _keys() -> str:
    parts = ["## Keys\n\nA key marked † does not exist in verl 0.9.1.\n"]
    for section, keys in _by_section(FIELDS):
        rows = [
            (f"`{_leaf(key)}`{'' if in_verl(key) else ' †'}", _values(key), _default(key), _meaning(key))
            for key in keys
        ]
        title = f"`{section}`" if section else "Top level"
        parts.append(f"### {title}\n\n{_table(('Key', 'Values', 'Default', 'Meaning'), rows)}")
    return "\n".join(parts)


def _verdicts() -> str:
    renamed = [(_code([old]), _code([new])) for old, new in RENAMED.items()]
    refused = [(entry.feature.rstrip(","), _code(entry.keys)) for entry in UNSUPPORTED]
    ignored = [
        (_code([section]) if section else "top level", _code(map(_leaf, keys)))
        for section, keys in _by_section(NO_EFFECT)
    ]
    return "\n".join(
        [
            "## Key by key\n\n`A.` stands for `actor_rollout_ref.`. The name of a section stands for every "
            "key under it.\n",
            f"### Other spellings\n\n{_table(('This spelling', 'Is read as'), renamed)}",
            f"### Refused when switched on\n\n{_table(('Feature', 'Keys'), refused)}",
            f"### No effect here\n\n{_table(('Section', 'Keys'), ignored)}",
        ]
    )


def _by_section(keys: Iterable[str]) -> list[tuple[str, list[str]]]:
    def section(key: str) -> str:
        return key.rpartition(".")[0]

    return [(name, list(group)) for name, group in groupby(sorted(keys, key=section), section)]


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def _code(keys: Iterable[str]) -> str:
    return ", ".join(f"`{key.replace('actor_rollout_ref.', 'A.')}`" for key in keys)


def _meaning(key: str) -> str:
    return FIELDS[key].description or ""


def _default(key: str) -> str:
    if key in FOLLOWS:
        return f"same as `{FOLLOWS[key].removeprefix('actor_rollout_ref.')}`"
    default = FIELDS[key].default
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def _values(key: str) -> str:
    return _describe(TypeAdapter(FIELDS[key].rebuild_annotation()).json_schema())


def _describe(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(map(_describe, schema["anyOf"]))
    if "enum" in schema or "const" in schema:
        return _code(schema.get("enum") or [schema["const"]])
    if "prefixItems" in schema:
        return f"pair of {_describe(schema['prefixItems'][0])}"
    if "items" in schema:
        return f"list of {_describe(schema['items'])}"
    bounds = ", ".join(f"{sign} {schema[name]}" for name, sign in _SIGNS.items() if name in schema)
    return f"{_TYPES.get(schema['type'], schema['type'])} {bounds}".strip()


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


if __name__ == "__main__":
    for path, content in pages(Path("docs")).items():
        path.write_text(content, encoding="utf-8")
