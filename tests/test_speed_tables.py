import json

from benchmarks.speed.tables import render
from tests.support.processes import ROOT


def test_the_manual_has_the_tables_of_the_published_figures():
    figures = json.loads((ROOT / "reports/published/speed.json").read_text())
    assert render(figures) in (ROOT / "docs/performance.md").read_text()
