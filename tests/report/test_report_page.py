"""The report in a real browser: a system Chromium, driven by Playwright."""

import shutil

import numpy as np
import pytest

from megatron_patches.report.command import compare_runs
from megatron_patches.report.comparison import COLOURS
from tests.report.made_up import write_run

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")

MARKUP = "<img src=x onerror=alert(1)>$data"
CLOSING = "</script><script>alert(2)</script>"
PIXELS = """(canvas, colour) => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const wanted = colour && [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
    let count = 0;
    for (let i = 0; i < data.length; i += 4) {
        const pixel = [...data.subarray(i, i + 3)];
        const vivid = Math.max(...pixel) - Math.min(...pixel) > 24;
        count += data[i + 3] > 200 && (wanted ? wanted.every((v, c) => Math.abs(v - pixel[c]) < 6) : vivid);
    }
    return count;
}"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    maxvio = np.ones((5000, 1)) * [2, 4, 9]
    maxvio[2499, 1] = 78
    runs = [write_run(root / MARKUP, maxvio, gate_share=0.25, bias_drift=0.01, settings={"data": CLOSING})]
    runs += [write_run(root / f"sign-{n}", np.full((5000, 3), 10 * n), "sign", seed=n) for n in (1, 2, 3)]
    compare_runs(runs, root / "report.html")
    return root / "report.html"


@pytest.fixture
def visit(browser):
    """Every visit must pass without an error, a dialog or a request."""
    page, trouble = browser.new_page(viewport={"width": 1300, "height": 1000}), []
    for event in ("pageerror", "dialog"):
        page.on(event, lambda what: trouble.append(what))
    page.on("console", lambda message: message.type != "error" or trouble.append(message))
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request))

    def visit(path):
        page.goto(path.as_uri())
        return page

    yield visit
    page.close()
    assert trouble == []


def point(plot, across, down=0.5):
    """`across` is a share of the x axis, which leaves room for labels on its left."""
    plot.scroll_into_view_if_needed()
    box, left = plot.bounding_box(), 52
    return box["x"] + left + across * (box["width"] - left - 14), box["y"] + down * box["height"]


def hover(page, plot, *place):
    page.mouse.move(*point(plot, *place))
    return " ".join(page.inner_text("#tooltip").split())


def test_every_chart_is_drawn_and_names_stay_text(visit, report):
    page = visit(report)
    titles = page.locator("h3").all_inner_texts()
    assert {"MaxVio, worst layer", "MinVio", "LM loss", "Bias drift", "Gate share", MARKUP} <= set(titles)
    assert "Dropped assignments" not in titles
    assert all(canvas.evaluate(PIXELS) > 20 for canvas in page.locator("canvas").all())
    assert page.locator("#legend button").all_inner_texts() == [MARKUP, "sign-* (3 seeds)"]
    assert MARKUP in page.inner_text("#summary") and CLOSING in page.inner_text("#differences")
    assert page.locator("img").count() == 0


def test_hover_zoom_and_the_switches(visit, report):
    page = visit(report)
    plot = page.locator("#main .plot").nth(1)
    assert f"sign-* 20 10 to 30 mean 20 {MARKUP} 4 mean 4 sampling floor 0.25" in hover(page, plot, 0.2)

    for _ in range(2):
        page.mouse.move(*point(plot, 0.4))
        page.mouse.down()
        page.mouse.move(*point(plot, 0.58))
        page.mouse.up()
    low, high = page.evaluate("steps.view")
    assert 2300 < low < 2500 < high < 2700
    assert f"step 2,500 {MARKUP} 78 " in hover(page, plot, (2500 - low) / (high - low))
    plot.dblclick()
    assert page.is_disabled("#reset") and page.evaluate("steps.view") == [0.5, 5000.5]

    page.get_by_role("button", name="MTP").click()
    assert f"{MARKUP} 9 " in hover(page, plot, 0.2)
    canvas = plot.locator("canvas")
    assert canvas.evaluate(PIXELS, COLOURS["sign"]) > 100
    page.get_by_role("button", name="sign-*").click()
    assert canvas.evaluate(PIXELS, COLOURS["sign"]) == 0 and "sign" not in hover(page, plot, 0.2)


def test_heat_maps_and_profiles_tell_their_values(visit, report):
    page = visit(report)
    loads = page.locator("#load-maps .plot").first
    assert hover(page, loads, 0.06, 0.2) == "layer 1, expert 0 about 3 times the mean load"
    assert hover(page, loads, 0.95, 0.7) == "MTP 1, expert 7 no token"
    assert hover(page, page.locator("#maxvio-maps .plot").first, 0.2, 0.4).endswith("MaxVio about 4")
    assert hover(page, page.locator("#profiles .plot").nth(1), 0.5).startswith(f"layer 2 {MARKUP} 78 ")


def test_one_perfectly_balanced_step_can_be_shown(visit, tmp_path):
    compare_runs([write_run(tmp_path / "a", [[0]], mtp=0, maxvio_floor=0)], tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    assert hover(page, page.locator("#main .plot").first, 0.5) == "step 1 a 0 sampling floor 0"
