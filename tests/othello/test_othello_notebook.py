"""The notebook's rules on null models and a user's games, and its explorer in a real JupyterLab."""

import json
import secrets
import subprocess
import sys
import time

import nbformat
import pytest
from checkout import ROOT, notebook
from notebooks import NotebookFailed, execute

from mechlib.othello.games import random_games
from tools.browser import chromium

STEM = "02_othello_world_model"

EXPLORER = """
import othello_rules
from mechlib.othello.edits import VectorEdit
from mechlib.othello.explorer import Explorer
from mechlib.othello.games import random_games

model = othello_rules.Planted()
Explorer(model, model.probes()[1], random_games(1, 6), VectorEdit(model.probes()), moves=8)
"""


def test_every_rule_fails_on_models_that_have_learned_nothing_of_a_users_games(tmp_path):
    path, games = tmp_path / "<b>club games.txt", random_games(30, 6).transcripts()
    path.write_text("\n".join(["Club night", *games, games[0], "e4a1"]))
    parameters = {"preset": "smoke", "games": str(path), "board_size": 6, "steps": 2}
    result = execute(STEM, tmp_path, parameters, after={"setup": "claims.suspended = None"})
    assert {claim["id"]: claim["verdict"] for claim in result["claims"]} == {
        f"OTH-{number}": "differs" for number in range(1, 12)
    }
    for claim in result["claims"][6:9]:  # not only by their first check, that the model has learned at all
        assert not all(list(claim["checks"].values())[1:])
    assert result["inputs"] == {"games": 31, "skipped": 1}
    cells = nbformat.read(tmp_path / f"{STEM}.ipynb", 4).cells
    pages = [output.get("data", {}).get("text/html", "") for c in cells for output in c.get("outputs", [])]
    assert "&lt;b&gt;club" in "".join(pages) and "<b>club" not in "".join(pages)


def test_too_few_games_stop_the_run_before_any_training(tmp_path):
    (tmp_path / "games.txt").write_text("f5d6c3\nf5f6e6\n")
    with pytest.raises(NotebookFailed, match="a split needs 3 games"):
        execute(STEM, tmp_path, {"games": str(tmp_path / "games.txt")})


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """The address of a notebook that holds the explorer, in a JupyterLab on loopback."""
    nbformat.write(notebook(EXPLORER), tmp_path / "explore.ipynb")
    for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    monkeypatch.setenv("JUPYTER_TOKEN", token := secrets.token_hex())
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--LabApp.extension_manager=readonly",
    ]
    options += ["--LabApp.news_url=", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path) as server:
        try:
            while not (pages := list(tmp_path.glob("jupyter/jpserver-*-open.html"))):
                assert server.poll() is None, "JupyterLab did not start"
                time.sleep(0.2)
            about = json.loads(pages[0].with_name(pages[0].name.replace("-open.html", ".json")).read_bytes())
            yield f"{about['url']}lab/tree/explore.ipynb?token={token}"
        finally:
            server.terminate()


@pytest.mark.skipif(not chromium(), reason="needs Chromium")
def test_a_click_in_jupyterlab_flips_a_disc_and_changes_the_moves(lab):
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium()).new_page()
        page.set_default_timeout(120_000)
        expect.set_options(timeout=60_000)
        page.goto(lab)
        page.get_by_text("| Idle").wait_for()
        page.locator(".jp-CodeCell .cm-content").first.click()
        page.keyboard.press("Control+Enter")
        status, disc = (
            page.locator("div.widget-label", has_text="to move"),
            page.get_by_title("c3", exact=True),
        )
        before, colour = status.inner_text(), disc.evaluate("button => getComputedStyle(button).color")
        disc.click()
        expect(status).to_contain_text("c3 flipped")
        expect(disc).not_to_have_css("color", colour)
        legal, played = status.inner_text().split("Legal: ")[1].removesuffix(".").split(". The model's: ")
        assert legal == played and f"Legal: {legal}." not in before
        page.locator(".noUi-handle").press("ArrowRight")
        expect(status).to_contain_text("White to move. ")
        expect(page.locator(".jupyter-button", has_text="●")).to_have_count(13)
