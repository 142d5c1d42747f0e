"""Well-known models whose configs ship with the package, so that planning for them needs no download."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from trainer.specs.surveyed import SurveyedShape

SURVEYS = Path(__file__).with_name("preset_surveys.json")


@cache
def presets() -> dict[str, dict[str, Any]]:
    return json.loads(Path(__file__).with_name("presets.json").read_text())


@cache
def preset_surveys() -> dict[str, SurveyedShape]:
    """By hub id, the shapes of the presets that the fast decoder cannot run."""
    return {name: SurveyedShape.from_json(each) for name, each in json.loads(SURVEYS.read_text()).items()}


def find_preset(path: str) -> dict[str, Any] | None:
    """The preset with this name or hub id. A folder of that name wins."""
    if Path(path).expanduser().is_dir():
        return None
    named = (p for name, p in presets().items() if path.lower() in (name, p["hub_id"].lower()))
    return next(named, None)
