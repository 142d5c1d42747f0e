"""The folders of studies that ran on a GPU."""

from pathlib import Path

_ROOT = Path(__file__).parents[2]
#: Studies as version 0.1.0 stored them. They are samples of format 1, and must never be regenerated.
RELEASED = _ROOT / "tests/tuner/released_studies"
#: The studies that the manual's figures come from.
PUBLISHED = _ROOT / "reports/published"


def studies_in(*parents):
    return [file.parent for parent in parents for file in sorted(parent.glob("*/summary.json"))]


def parent_and_name(folder):
    return f"{folder.parent.name}/{folder.name}"
