"""Rewrite notebooks/, figures/, data/ and the README's scoreboard from a run with the default parameters."""

import argparse
import asyncio
import base64
import io
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import kaleido
import nbformat
from PIL import Image

from mechlib.execution import NotebookFailed, execute, read_notebook
from mechlib.files import write_bytes
from mechlib.locations import bundled, cache_folder
from mechlib.pages import PLOTLY
from mechlib.report import runs_html
from mechlib.studies import notebooks
from tools.browser import NAMES, chromium
from tools.scoreboard import with_scoreboard, write_scoreboard
from tools.shipping import ship_checkpoints, ship_runs
from tools.tidy import check_notebook, check_paths, outputs, strip

WIDTH = 900


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.publish", description=__doc__)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help="default: all")
    parser.add_argument(
        "--checkpoints",
        metavar="KEY",
        help="only ship the checkpoints of the unfinished runs whose keys start with KEY",
    )
    arguments, root = parser.parse_args(), bundled("")
    try:
        if arguments.checkpoints:
            keys = ship_checkpoints(root / "data", cache_folder() / "runs", arguments.checkpoints)
            print(f"Shipped the checkpoints of: {', '.join(keys) or 'none'}")
            return 0
        if not (browser := chromium()):
            raise FileNotFoundError(f"still pictures need BROWSER_PATH, or on PATH one of {', '.join(NAMES)}")
        os.environ["BROWSER_PATH"] = browser
        with_scoreboard(root)  # a README without its markers fails now, not after the notebooks
        for notebook in notebooks(arguments.studies).values():
            publish(notebook, root)
    except (ValueError, OSError, NotebookFailed) as error:
        print(f"publish: {error}", file=sys.stderr)
        return 1
    return 0


def publish(source: Path, root: Path) -> None:
    """A notebook that fails a check is not written, and ships no run."""
    stem = source.stem
    for _ in range(2):  # a second time only if the first had to compute a run
        print(f"# {source.name}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch)
            environment = {"MECHLIB_PRESET": "laptop", "MECHLIB_PROGRESS": "0"}
            notebook = strip(read_notebook(execute(source, out, {}, environment, echo=True)))
            used = json.loads((out / "runs" / f"{stem}.json").read_bytes())
            claims = (out / "claims" / f"{stem}.json").read_bytes()
            figures = {
                path.stem: json.loads(path.read_bytes()) for path in out.glob(f"figures/{stem}/*.json")
            }
        reads_as_shipped = _relabel(notebook, used)
        pictures = asyncio.run(_draw(notebook, figures))
        check_notebook(source.name, notebook)
        check_paths(f"the claims file of {stem}", json.loads(claims))
        ship_runs(root / "data", cache_folder() / "runs", stem, used)
        if reads_as_shipped:
            break
    else:
        raise ValueError(f"{source.name} computes runs even when they are shipped")
    write_bytes(source, nbformat.writes(notebook).encode() + b"\n")
    write_bytes(root / "data" / "claims" / f"{stem}.json", claims)
    for path in root.glob(f"figures/{stem}/*.png"):
        path.unlink()
    for name, picture in pictures.items():
        write_bytes(root / "figures" / stem / f"{name}.png", picture)
    write_scoreboard(root)
    print(
        f"Published {stem}: {source.stat().st_size / 1e6:.2f} MB, {len(pictures)} figures, {len(used)} runs"
    )


def _relabel(notebook: nbformat.NotebookNode, used: dict[str, dict[str, Any]]) -> bool:
    """List every run as shipped. False if the notebook says more of their origin, and so must run again."""
    listed, shipped = (
        runs_html(used),
        runs_html({key: run | {"origin": "shipped"} for key, run in used.items()}),
    )
    said = ""
    for output in outputs(notebook):
        data = output.get("data", {})
        if "text/html" in data:
            data["text/html"] = data["text/html"].replace(listed, shipped)
        said += output.get("text", "") + data.get("text/html", "") + data.get("text/plain", "")
    origins = {run["origin"] for run in used.values()}
    return "computed" not in origins and not ("cached" in origins and "cached" in said)


async def _draw(notebook: nbformat.NotebookNode, figures: dict[str, Any]) -> dict[str, bytes]:
    """Give each plotly output a PNG, as the renderer "plotly_mimetype+png" does; return those of `figures`.

    Drawing them here starts one browser in all, where the renderer starts one a figure.
    """
    drawn: dict[str, bytes] = {}
    async with kaleido.Kaleido(mathjax=False) as browser:

        async def picture(figure: dict[str, Any]) -> bytes:
            figure = {part: figure.get(part, {}) for part in ("data", "layout")}
            if (identity := json.dumps(figure, sort_keys=True)) not in drawn:
                layout = figure["layout"].get("template", {}).get("layout", {}) | figure["layout"]
                size = {"width": layout.get("width", WIDTH), "height": layout.get("height", 450)}
                png = await browser.calc_fig(figure, {"format": "png", "scale": 1, **size})
                drawn[identity] = _in_palette(png)
            return drawn[identity]

        for output in outputs(notebook):
            if PLOTLY in output.get("data", {}):
                output.data["image/png"] = base64.b64encode(await picture(output.data[PLOTLY])).decode()
        return {name: await picture(figure) for name, figure in figures.items()}


def _in_palette(png: bytes) -> bytes:
    """The picture in 256 colours, at about a third of the size."""
    picture = Image.open(io.BytesIO(png)).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE)
    picture.save(smaller := io.BytesIO(), "PNG", optimize=True)
    return smaller.getvalue()


if __name__ == "__main__":
    sys.exit(main())
