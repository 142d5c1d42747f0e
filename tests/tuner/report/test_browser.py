"""The page in real Chromium, with no network."""

import shlex

import pytest
import yaml
from playwright.sync_api import sync_playwright

from tests.support import report_studies as made
from tests.support.modelled_studies import detailed
from tests.support.programs import program
from tests.support.stored_studies import RELEASED
from trainer.config.load import load_job
from tuner.records import LENGTHS_FILE, JobSource, load_study
from tuner.report.page import write_report
from tuner.storage.files import save_study

pytestmark = pytest.mark.slow

LAPTOP, PHONE = {"width": 1280, "height": 720}, {"width": 375, "height": 667}
WITH_OOM = RELEASED / "ppo-7b-40g"
DRAWN = "body[data-drawn=true]"


@pytest.fixture(scope="module")
def browser():
    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens a study's page. Any request, script error or console error fails the test."""
    trouble, context = (
        [],
        browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"]),
    )

    def show(study, size=LAPTOP, lengths=None):
        save_study(tmp_path, study)
        if lengths:
            (tmp_path / LENGTHS_FILE).write_text(lengths.model_dump_json())
        address, page = write_report(tmp_path).as_uri(), context.new_page()
        page.set_default_timeout(120_000)
        page.set_viewport_size(size)
        page.on("request", lambda request: request.url == address or trouble.append(request.url))
        page.on("pageerror", trouble.append)
        page.on("console", lambda message: message.type != "error" or trouble.append(message.text))
        page.goto(address)
        page.wait_for_selector(DRAWN)
        return page

    yield show
    context.close()
    assert trouble == []


@pytest.mark.parametrize(
    ("state", "size"), [("faster", LAPTOP), *((state, PHONE) for state in made.STATES)], ids=str
)
def test_the_answers_are_on_the_first_screen_and_every_plot_is_drawn(show, state, size):
    page = show(made.STATES[state](), size)
    box = page.locator(".answers").bounding_box()
    assert box["y"] + box["height"] < size["height"]
    assert page.evaluate("document.documentElement.scrollWidth") == size["width"]
    for plot in page.locator(".plot:visible").all():
        assert plot.locator(".trace").count() > 0
        assert plot.locator(".nsewdrag").first.bounding_box()["width"] > 0.4 * plot.bounding_box()["width"]


def test_every_section_fits_a_phone_and_a_click_selects_a_next_steps_arguments(show):
    study, lengths = detailed()
    page = show(study, PHONE, lengths)
    assert page.locator("html, #next .card, #communication .card, #untried .card").evaluate_all(CROPPED) == []
    assert [plot.locator(".trace").count() for plot in page.locator("#generation .plot").all()] == [2, 2, 1]
    page.locator(".steps pre").first.click()
    assert page.evaluate("getSelection().toString()") == "--budget 21m"


@pytest.mark.parametrize(("state", "whole"), [("nothing_fits", True), ("failed", False)])
def test_a_phone_shows_all_of_what_would_help_and_only_the_start_of_a_long_error(show, state, whole):
    study = made.nothing_fits()
    study.state, study.message = state, "\n".join([study.message] * 8)
    notice = show(study, PHONE).locator("header .notice")
    assert notice.evaluate("box => box.scrollHeight == box.clientHeight") == whole


def test_the_buttons_copy_what_the_loader_reads_as_the_tuned_knobs(show, tmp_path):
    study = made.finished()
    study.source = JobSource()
    page, copied = show(study), {}
    for name in ("yaml", "overrides"):
        page.click(f"[data-copy={name}]")
        page.wait_for_selector(f"[data-copy={name}]:text('Copied')")
        copied[name] = page.evaluate("navigator.clipboard.readText()")
    assert yaml.safe_load(copied["yaml"])["critic"] == {"ppo_max_token_len_per_gpu": 32768}
    (tmp_path / "copied.yaml").write_text(copied["yaml"])
    for job in (load_job(tmp_path / "copied.yaml", []), load_job(None, shlex.split(copied["overrides"]))):
        assert {key: job.config.value(key) for key in study.result.changed} == study.result.changed


def test_the_table_sorts_by_value_with_failures_last(show):
    study = made.finished()
    study.trials[0].throughput = 999.0
    page = show(study)
    known = sorted(trial.throughput for trial in study.trials if trial.throughput)
    for expected in (known, known[::-1]):
        page.click(".sortable button:text('Tokens/s')")
        cells = page.locator(".sortable td:nth-child(3)").evaluate_all("all => all.map(c => c.dataset.value)")
        assert cells == [*map(str, expected), *[""] * (len(study.trials) - len(known))]


def test_plots_follow_the_theme_and_folded_ones_draw_on_opening(show):
    page = show(made.finished())
    page.click(".more > summary")
    page.wait_for_selector(".more .plot .trace", state="attached")
    page.emulate_media(color_scheme="dark")
    page.wait_for_selector("#time .main-svg[style*='rgb(23, 27, 35)']")
    assert (
        page.locator("#time .card").evaluate("c => getComputedStyle(c).backgroundColor") == "rgb(23, 27, 35)"
    )


def test_the_trial_table_fits_a_desktop_and_keeps_its_first_column_on_a_phone(show):
    page = show(load_study(WITH_OOM))
    table, raw = page.locator("#trials .scroll"), page.locator("#trials pre", has_text="79.18 GiB")
    assert not raw.is_visible()
    page.click("#trials summary:has-text('limit of 40.0')")
    assert raw.is_visible()
    assert table.evaluate("table => table.scrollWidth - table.clientWidth") == 0
    page.set_viewport_size(PHONE)
    answers = page.locator(".answers").bounding_box()
    assert answers["y"] + answers["height"] < PHONE["height"]
    assert table.evaluate("table => { table.scrollLeft = 400; return table.scrollLeft }") == 400
    assert table.locator("td").first.bounding_box()["x"] == table.bounding_box()["x"]


#: What a print would hold. It runs straight after the page's own handler, since printing does not wait.
PRINTED = """() => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  dispatchEvent(new Event("beforeprint"));
  const drawings = all(".plot").map((plot) => plot.querySelector(".main-svg:has(.trace)"));
  return {
    folded: all("details:not([open])").length,
    backgrounds: [...new Set(drawings.map((svg) => svg?.style.background))],
    widths: [...new Set(drawings.map((svg) => svg?.getAttribute("width")))],
  };
}"""
CROPPED = """all => all.filter((part) => part.scrollWidth > part.clientWidth).map((part) => part.className)"""


def test_paper_holds_every_figure_in_light_colours_and_the_screen_is_restored(show):
    study, lengths = detailed()
    study.trials += [made.trial(2, study.trials[0].knobs | made.YOURS, usable=30)]
    page = show(study, lengths=lengths)
    page.emulate_media(color_scheme="dark")
    dark = "#time .main-svg[style*='rgb(23, 27, 35)']"
    page.wait_for_selector(dark)
    folded = page.locator("details:not([open])").count()
    assert page.evaluate(PRINTED) == {
        "folded": 0,
        "backgrounds": ["rgb(255, 255, 255)"],
        "widths": ["660", "310"],
    }
    page.emulate_media(media="print")
    for width in (703, 725):  # A4 and Letter, inside their margins
        page.set_viewport_size({"width": width, "height": 1000})
        assert page.locator("html, .card, .scroll").evaluate_all(CROPPED) == []
    page.emulate_media(media="screen")
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    page.wait_for_selector(dark)
    assert page.locator("details:not([open])").count() == folded > 0


def test_users_text_stays_text(show):
    text = '</script><b id="mine">a & b</b> {{ 7 * 7 }}'
    study = made.unfinished()
    study.name = study.command = study.message = study.hardware.name = study.trials[1].cause = text
    study.method.notes, study.versions = [text], {text: text}
    page = show(study)
    assert page.locator("#mine").count() == 0
    for place in (".eyebrow", ".job", ".notice", ".facts pre", ".facts ul", ".sortable"):
        assert text in page.locator(place).text_content()
    plot = page.locator("[data-figure=progress]")
    plot.locator(".xy2 .point").first.hover(force=True)
    assert '</script><b id="mine">a & b</b>' in plot.locator(".hovertext").text_content()
