import json

import nbformat
import pandas as pd
import plotly.graph_objects as go
import pytest
from checkout import MARKUP, NGRAM, ROOT, S5, notebook
from nbformat.v4 import new_code_cell, new_markdown_cell, new_output

from mechlib import plots
from mechlib.claims import Claims, table_html
from mechlib.pages import PLOTLY, WIDGET, to_page
from mechlib.site import write_site
from tools.browser import chromium


def showing(source, data):
    return new_code_cell(source, outputs=[new_output("display_data", data)])


def drawing(trace, title):
    return showing(
        "figure.show()", {PLOTLY: json.loads(go.Figure(trace, {"title": plots.text(title)}).to_json())}
    )


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, claims = tmp_path_factory.mktemp("site") / "my results", Claims()
    claims.state("S5-1", MARKUP, MARKUP, MARKUP)
    claims.judge("S5-1", {MARKUP: False}, value=1, finding=MARKUP)
    claims.state("S5-2", "Another.", "A rule.", None)
    claims.untested("S5-2", "No model.")
    report = notebook(
        new_markdown_cell("# Squares\n\nIs $x^2 < y_1$?\n\n## Look\n\n$$\\sum_g \\frac{a_g}{|G|}$$"),
        "import math",
        drawing(go.Scatter(y=[1, 4, 9], hovertext=MARKUP), MARKUP),
        new_markdown_cell("## Look\n\n### Closer at $\\chi$"),
        drawing(go.Heatmap(z=[[1, 2], [3, 4]]), "heat"),
        showing("table", {"text/html": pd.DataFrame({"name": [MARKUP], "x": [0.5]}).to_html()}),
        showing("slider", {WIDGET: {"model_id": "0"}, "text/plain": "IntSlider(value=0)"}),
        showing("quote", {"text/markdown": MARKUP}),
        new_code_cell(f"print({MARKUP!r})", outputs=[new_output("stream", text=MARKUP)]),
        showing("report.finish({})", {"text/html": table_html(claims.rows())}),
    )
    error = new_output("error", ename="E", evalue="", traceback=["\x1b[31mValueError\x1b[0m: " + MARKUP])
    (folder / "claims").mkdir(parents=True)
    nbformat.write(report, folder / f"{S5}.ipynb")
    nbformat.write(notebook(new_code_cell("fail()", outputs=[error])), folder / f"{NGRAM}.ipynb")
    results = {
        "preset": "laptop",
        "parameters": {"group": MARKUP},
        "inputs": {"order": 6},
        "claims": claims.rows(),
    }
    (folder / "claims" / f"{S5}.json").write_text(json.dumps(results))
    return write_site(folder).parent


@pytest.fixture(scope="module")
def browser():
    if not chromium():
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium())


@pytest.fixture
def visit(browser):
    """Opens a page from disk and waits for every figure. An error or an outside request fails the test."""
    page, problems = browser.new_page(offline=True), []
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on(
        "request",
        lambda request: request.url.startswith(("file:", "data:", "blob:")) or problems.append(request),
    )

    def visit(path):
        page.goto(path.as_uri())
        for plot in page.locator(".plot").all():
            plot.and_(page.locator(".drawn")).locator(".main-svg").first.wait_for(timeout=120_000)
        return page

    yield visit
    page.close()
    assert problems == []


def test_a_report_has_live_figures_maths_contents_and_folded_code(site, visit):
    page = visit(site / f"{S5}.html")
    assert page.locator(".scatterlayer .point").count() == 3 and page.locator(".hm image").count() == 1
    assert page.locator(".gtitle").first.text_content() == MARKUP
    assert page.locator("math[display=block] mfrac").is_visible()
    assert page.locator("main").get_by_text(MARKUP, exact=True).count() >= 5
    assert page.locator("img, main b:text('bold')").count() == 0 and page.title() == "Squares · mechlib"
    assert "IntSlider" not in page.content()
    assert page.locator(".contents a").count() == 3
    page.locator(".contents a").nth(1).click()
    assert page.locator(":target + h3").is_visible()
    assert page.locator("details.code pre:visible").count() == 0
    page.get_by_text("Show all code").click()
    assert page.locator("details.code pre:visible").first.inner_text().split() == [
        "import",
        "math",
        "figure.show()",
    ]


def test_the_index_lists_every_claim_and_a_run_that_stopped(site, visit):
    page = visit(site / "index.html")
    assert page.locator(".scoreboard td.count").all_inner_texts() == ["·", "1", "·", "1"]
    assert page.locator("#S5-1").text_content().count(MARKUP) == 5 and "No model." in page.inner_text("#S5-2")
    assert page.locator("img").count() == 0 and page.locator(".plot.drawn").count() == 1
    page.get_by_text("Its page").click()
    assert page.inner_text("pre.error") == f"ValueError: {MARKUP}"


def test_the_committed_reports_draw_every_figure(tmp_path, visit):
    published = sorted(ROOT.glob("data/claims/*.json"))
    assert len(published) == len(list(ROOT.glob("notebooks/*.ipynb")))
    (tmp_path / "claims").symlink_to(ROOT / "data" / "claims")
    for claims in published:
        (tmp_path / f"{claims.stem}.ipynb").symlink_to(ROOT / "notebooks" / f"{claims.stem}.ipynb")
    write_site(tmp_path)
    for claims in published:
        page = visit(tmp_path / f"{claims.stem}.html")
        assert (
            page.locator(".plot.drawn").count()
            == (tmp_path / f"{claims.stem}.ipynb").read_text().count(PLOTLY)
            > 0
        )
        assert page.locator("code.tex").all_inner_texts() == []


def test_a_formula_that_cannot_be_converted_shows_as_its_source():
    (block,) = to_page(notebook(new_markdown_cell(r"$\left( a < b$ and `$x$`"))).blocks
    assert r'<code class="tex">\left( a &lt; b</code>' in block and "<code>$x$</code>" in block
