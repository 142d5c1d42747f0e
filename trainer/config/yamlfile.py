"""Read a user's YAML file: as people save it, within limits, and without running code."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from trainer.errors import InputError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 20_000  # with every alias expanded; a long text counts once for each 100 characters

_TAG = "tag:yaml.org,2002:"
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9_]*|0x[0-9a-fA-F]+)$")
_FLOAT = re.compile(
    r"[-+]?(([0-9][0-9_]*\.[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.(inf|Inf|INF))$"
    r"|\.(nan|NaN|NAN)$"
)
_PLAIN_TAGS = {_TAG + name for name in ("null", "bool", "int", "float", "str", "seq", "map")}


class _Loader(yaml.SafeLoader):
    """Plain data only. ``1e-6`` is a number; ``010``, ``1:30`` and dates stay text; a key is given once."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, form) for tag, form in forms if tag in (_TAG + "null", _TAG + "bool", _TAG + "merge")]
        for first, forms in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"line {line}: a key must be a plain name")
            if key.value in lines and key.tag != _TAG + "merge":
                raise ValueError(f"{key.value} is given twice, on lines {lines[key.value]} and {line}")
            lines[key.value] = line
        return node


class _Dumper(yaml.SafeDumper):
    """Quotes any text that ``_Loader`` or a YAML 1.1 reader would take for something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')


for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(_TAG + "int", _INTEGER, list("-+0123456789"))
    _side.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+0123456789."))


def read_yaml(path: Path) -> Any:
    """Return the file's one document, or None if it is empty. Raise ``InputError`` for a bad file."""
    try:
        text = read_text(path)
        _check_pasted(text)
        _check_limits(text)
        documents = [found for found in yaml.load_all(text, _Loader) if found is not None]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        raise InputError(f"{path} is not valid YAML: {_describe(error)}.") from error
    except (yaml.YAMLError, ValueError, LookupError) as error:
        raise InputError(f"Cannot read {path}: {str(error).splitlines()[0]}.") from error
    if len(documents) > 1:
        raise InputError(f"{path} holds {len(documents)} YAML documents, separated by '---'. Keep one.")
    return documents[0] if documents else None


def read_keys(path: Path) -> dict[str, Any] | None:
    """The keys and values of a job file, or None if it is empty."""
    tree = read_yaml(path)
    if not isinstance(tree, dict | None):
        raise InputError(f"{path} must hold keys and values, such as 'data.train_batch_size: 256'.")
    return tree


def dump_yaml(data: Any) -> str:
    """Return YAML text that ``read_yaml`` reads back as the same data."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def read_text(path: Path) -> str:
    """The file's text, in whichever Unicode encoding it was saved."""
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES // 1024} KiB")
    try:
        return raw.decode(json.detect_encoding(raw))  # YAML and JSON mark their encodings in the same way
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8. Save the file as UTF-8") from error


def _check_pasted(text: str) -> None:
    """Name what copying from a web page leaves behind, because YAML's own errors do not."""
    for number, line in enumerate(text.splitlines(), start=1):
        if line.startswith("```"):
            raise ValueError(f"line {number} is a Markdown fence. Remove it")
        if re.match(r" *(-|[\w.]+:)?\xa0", line):
            raise ValueError(f"line {number} has a no-break space where YAML needs a plain one")


def _check_limits(text: str) -> None:
    """Measure the document from the parser's events, before anything is built from it."""
    anchors: dict[str | None, tuple[int, int]] = {}  # each one's values and levels
    open_nodes: list[tuple[str | None, int]] = []  # each one's anchor, and the values before it
    deepest = [0]  # the lowest level reached under each open node
    values = 0
    for event in yaml.parse(text, _Loader):
        if (tag := getattr(event, "tag", None)) and tag not in _PLAIN_TAGS:
            raise ValueError(f"the tag {tag.replace(_TAG, '!!')} is not allowed: give plain values only")
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
            deepest.append(len(open_nodes))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), reached = open_nodes.pop(), deepest.pop()
            anchors[anchor] = (values - before, reached - len(open_nodes))
            deepest[-1] = max(deepest[-1], reached)
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _ in open_nodes):
                raise ValueError(f"the alias *{event.anchor} is used inside itself")
            size, levels = anchors.get(event.anchor, (1, 0))
            deepest[-1] = max(deepest[-1], len(open_nodes) + levels)
            values += size
        elif isinstance(event, yaml.ScalarEvent):
            size = 1 + len(event.value) // 100
            anchors[event.anchor] = (size, 0)
            values += size
        if deepest[-1] > MAX_DEPTH:
            raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH} levels")
        if values > MAX_VALUES:
            raise ValueError(f"with its aliases expanded, it is over the limit of {MAX_VALUES:,} values")


def _describe(error: yaml.MarkedYAMLError) -> str:
    problem, mark = error.problem or "", error.problem_mark
    if "'\\t'" in problem:
        problem = "it has a tab, and YAML is indented with spaces"
    elif "escape" in problem:
        problem += ". Put text that has backslashes in single quotes"
    elif error.context and error.context_mark:
        problem += f", {error.context} from line {error.context_mark.line + 1}"
    return f"line {mark.line + 1}, column {mark.column + 1}: {problem}" if mark else problem
