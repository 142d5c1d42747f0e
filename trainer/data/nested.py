"""Decoding lists and mappings that were stored as text, as a trip through CSV or a database leaves them."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

NESTED_START = re.compile(r"""\s*(?:"?[\[{]|\(\{|array\(\[)""")
#: A Python string, or a place between two mappings where NumPy prints no comma.
STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|(?<=\})\s+(?=\{)""", re.DOTALL)
NUMPY_WRAPPER = re.compile(r"array|np\.(?:str_|bool_?|u?int\d+|float\d+)")
NAMED_CONSTANTS = {"nan": float("nan"), "inf": float("inf"), "np.True_": True, "np.False_": False}


def decode_nested(value: Any) -> Any:
    """The list or mapping that a text spells in JSON or Python. Any other value is returned as it is."""
    if not isinstance(value, str) or not NESTED_START.match(value):
        return value
    for parse in (json.loads, _parse_python):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            decoded = parse(value.strip())
            if isinstance(decoded, str):  # it was encoded twice
                decoded = decode_nested(decoded)
            if isinstance(decoded, tuple):
                decoded = list(decoded)
            return decoded if isinstance(decoded, list | dict) else value
    return value


def _parse_python(text: str) -> Any:
    """Read what ``str`` prints for plain values and NumPy's arrays. Nothing in the text is run."""
    with warnings.catch_warnings(action="ignore"):  # the parser warns of odd escapes, as in LaTeX
        tree = ast.parse(STRING_OR_GAP.sub(lambda match: match[1] or ",", text), mode="eval")
    return ast.literal_eval(_WithoutNumpy().visit(tree))


class _WithoutNumpy(ast.NodeTransformer):
    """Replaces NumPy's spellings, such as ``array([1], dtype=object)`` and ``nan``, by plain literals."""

    def visit(self, node: ast.AST) -> ast.AST:
        match node:
            case ast.Call(func=function, args=[content]) if NUMPY_WRAPPER.fullmatch(ast.unparse(function)):
                return self.visit(content)
            case ast.Name() | ast.Attribute() if (name := ast.unparse(node)) in NAMED_CONSTANTS:
                return ast.Constant(NAMED_CONSTANTS[name])
            case ast.Constant(value=value) if value is ...:
                raise ValueError("NumPy left out the middle of a long array")
        return self.generic_visit(node)
