"""Take a screenshot of a study's report: python -m benchmarks.screenshot reports/NAME docs/report.png"""

import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from playwright.sync_api import sync_playwright

from tuner.records import load_study
from tuner.report.forecast import load_lengths
from tuner.report.page import render


def main(
    study: Path,
    image: Path,
    width: int = 1240,
    until: Annotated[str, typer.Option(help="The id of the last section to show.")] = "next",
    dark: bool = False,
    scale: float = 1.5,
) -> None:
    """Save the top of the report as an image. This needs Chromium on PATH, and the test extra."""
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        file = Path(folder) / "report.html"
        records = load_study(study)
        file.write_text(render(records, load_lengths(study, records)), encoding="utf-8")
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": width, "height": 800},
            color_scheme="dark" if dark else "light",
            device_scale_factor=scale,
            offline=True,
        )
        page.set_default_timeout(120_000)
        page.goto(file.as_uri())
        page.wait_for_selector("body[data-drawn=true]")
        bottom = page.locator(f"header, #{until}").last.evaluate(
            "part => part.getBoundingClientRect().bottom"
        )
        page.screenshot(
            path=image, full_page=True, clip={"x": 0, "y": 0, "width": width, "height": bottom + 28}
        )


if __name__ == "__main__":
    typer.run(main)
