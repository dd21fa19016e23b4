"""Boards and probe meshes as plotly figures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import plotly.graph_objects as go
from numpy.typing import NDArray
from plotly.subplots import make_subplots

from mechlib import plots
from mechlib.othello.boards import neighbours
from mechlib.othello.engine import board

FELT, GOLD, BLACK, WHITE = "#E4E9E2", "#F0C030", plots.INK, "#FFFFFF"


@dataclass(frozen=True)
class Panel:
    """One board. Every array has a value for each square.

    `discs` are in the "black" basis. `shade` colours the squares, from -1 (blue) to 1 (yellow). `dots` mark
    legal moves, `crosses` errors, and `rings` the squares to look at.
    """

    title: str
    discs: NDArray[np.uint8]
    shade: NDArray[np.floating] | None = None
    dots: NDArray[np.bool_] | None = None
    crosses: NDArray[np.bool_] | None = None
    rings: NDArray[np.bool_] | None = None


def boards(rows: Sequence[Sequence[Panel]], title: str, key: Mapping[str, str]) -> go.Figure:
    """Rows of boards. `key` says in the legend what "shade", "dots", "crosses" and "rings" mean."""
    titles = [plots.text(panel.title) for row in rows for panel in row]
    spacing = {"horizontal_spacing": 0.05, "vertical_spacing": 0.22 / len(rows)}
    figure = make_subplots(len(rows), len(rows[0]), subplot_titles=titles, **spacing)
    markers = {
        "shade": {"symbol": "square", "size": 13, "color": GOLD},
        "dots": {"size": 6, "color": BLACK},
        "crosses": {"symbol": "x", "size": 11, "color": plots.RED},
        "rings": {"symbol": "square-open", "size": 27, "color": plots.PURPLE, "line_width": 3},
    }
    for row, panels in enumerate(rows, start=1):
        for col, panel in enumerate(panels, start=1):
            size = round(len(panel.discs) ** 0.5)
            (y, x), names = np.divmod(np.arange(size**2), size), board(size).names
            shade = np.zeros(size**2) if panel.shade is None else np.nan_to_num(panel.shade)
            figure.add_heatmap(
                z=shade.reshape(size, size).round(2).tolist(), zmin=-1, zmax=1, xgap=1, ygap=1,
                colorscale=[plots.SKY, FELT, GOLD], showscale=False, hovertemplate="%{z}<extra></extra>",
                row=row, col=col,
            )  # fmt: skip
            disc = {"size": 140 / size, "line": {"color": BLACK, "width": 1}}
            layers = [(panel.discs == state, disc | {"color": c}) for state, c in ((1, BLACK), (2, WHITE))]
            layers += [(getattr(panel, name), markers[name]) for name in ("dots", "crosses", "rings")]
            for where, marker in layers:
                if where is not None:
                    figure.add_scatter(
                        x=x[where].tolist(), y=y[where].tolist(), mode="markers", marker=marker,
                        hoverinfo="skip", showlegend=False, row=row, col=col,
                    )  # fmt: skip
            axis = {
                "tickvals": list(range(size)),
                "showgrid": False,
                "showline": False,
                "constrain": "domain",
            }
            axis |= {"fixedrange": True, "row": row, "col": col}
            figure.update_xaxes(ticktext=[name[0] for name in names[:size]], range=[-0.5, size - 0.5], **axis)
            figure.update_yaxes(
                ticktext=[name[1] for name in names[::size]], range=[size - 0.5, -0.5],
                scaleanchor=figure.get_subplot(row, col).yaxis.anchor, **axis,
            )  # fmt: skip
    for name, meaning in key.items():
        figure.add_scatter(x=[None], y=[None], mode="markers", marker=markers[name], name=meaning)
    legend = {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"}
    figure.update_annotations(font_size=13)
    return figure.update_layout(title=title, height=130 + 280 * len(rows), legend=legend, showlegend=True)


def meshes(points: Mapping[str, NDArray[np.floating]], title: str) -> go.Figure:
    """Each model's [square, 3] points, joined along the board's rows and along its columns."""
    titles = [plots.text(name) for name in points]
    specs = [[{"type": "scene"}] * len(points)]
    figure = make_subplots(1, len(points), specs=specs, subplot_titles=titles, horizontal_spacing=0.01)
    for col, xyz in enumerate(points.values(), start=1):
        size = round(len(xyz) ** 0.5)
        for edges, name, colour in zip(
            neighbours(size), ("same row", "same column"), (plots.PURPLE, BLACK), strict=True
        ):
            gaps = np.full((len(edges), 1, 3), np.nan)
            x, y, z = np.hstack([xyz[edges], gaps]).reshape(-1, 3).round(3).T.tolist()
            text = np.take(board(size).names, np.c_[edges, edges[:, 0]]).ravel().tolist()
            figure.add_scatter3d(
                x=x, y=y, z=z, mode="lines", line={"color": colour, "width": 3}, name=name, hovertext=text,
                hoverinfo="text", showlegend=col == 1, row=1, col=col,
            )  # fmt: skip
    axis = {"showticklabels": False, "title_font_size": 10, "showline": False}
    axes = {f"{a}axis": axis | {"title_text": f"PC {i}"} for i, a in enumerate("xyz", start=1)}
    figure.update_scenes(**axes, aspectmode="cube", camera_eye={"x": 0.9, "y": -1.2, "z": 2.1})
    return figure.update_annotations(font_size=13).update_layout(title=title, legend_orientation="h")
