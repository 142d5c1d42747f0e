"""Well-known models whose configs ship with the package, so that planning for them needs no download."""

import json
from functools import cache
from pathlib import Path
from typing import Any


@cache
def presets() -> dict[str, dict[str, Any]]:
    return json.loads(Path(__file__).with_name("presets.json").read_text())


def find_preset(path: str) -> dict[str, Any] | None:
    """The preset with this name or hub id. A folder of that name wins."""
    if Path(path).expanduser().is_dir():
        return None
    named = (p for name, p in presets().items() if path.lower() in (name, p["hub_id"].lower()))
    return next(named, None)
