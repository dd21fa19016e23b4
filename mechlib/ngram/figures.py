"""Curves over seeds with the epoch boundaries drawn in, the buckets' histogram, passages, and tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.express as px
import plotly.graph_objects as go
from IPython.display import HTML
from numpy.typing import ArrayLike
from plotly.subplots import make_subplots

from mechlib import plots
from mechlib.ngram.counts import BUCKETS, Keys, bucket_of
from mechlib.text import NO_MATHS, printable

BUCKET_COLOURS = dict(zip(BUCKETS, px.colors.sample_colorscale("Viridis", len(BUCKETS)), strict=True))
BUCKET_COLOURS["0"] = "#B2182B"  # a novel context is another kind of thing, not a rarer one
LINE = 80  # characters of a passage
WORST = 12  # nats: the loss that gets the darkest colour


def seed_lines(
    frame: pd.DataFrame,
    x: str,
    panels: Mapping[str, str],
    colours: Mapping[str, str],
    title: str,
    by: str = "arm",
    unit: str = "nats",
    shared: bool = True,
    **settings: Any,
) -> go.Figure:
    """For each column of `panels` (and its heading), a panel with a line for each value of `by`.

    A line is the mean over seeds, and its bars reach the lowest and the highest seed. Without `shared`, each
    panel has its own vertical scale. `settings` go to `plotly.express.line`.
    """
    long = frame.melt([by, x], list(panels), var_name="panel").dropna()
    spread = long.groupby(["panel", by, x], sort=False).value.agg(["mean", "min", "max"]).reset_index()
    spread = spread.assign(up=spread["max"] - spread["mean"], down=spread["mean"] - spread["min"]).round(4)
    spread["panel"] = spread.panel.map(panels)
    settings = {
        "labels": {"mean": unit, "r": "training count r of the context", "arm": ""}
        | settings.pop("labels", {}),
        "facet_col_spacing": 0.03 if shared else 0.06,
        "category_orders": {by: list(frame[by].unique())},
        "render_mode": "svg",
        "error_y": "up",
        "error_y_minus": "down",
    } | settings
    figure = px.line(
        spread, x, "mean", color=by, color_discrete_map=colours, facet_col="panel", title=title, **settings
    )
    figure.update_traces(error_y={"width": 0, "thickness": 1}, line_width=1.8, marker_size=5)
    if not shared:
        figure.update_yaxes(matches=None, showticklabels=True)
    if x == "epoch":
        figure.update_xaxes(dtick=1, gridcolor="#9AA0A8", griddash="dot", rangemode="tozero")
    if settings.get("log_x"):
        figure.update_xaxes(dtick="D2", minorloglabels="complete")
    return plots.tidy_facets(figure)


def seed_dots(
    frame: pd.DataFrame, panels: Mapping[str, str], colours: Mapping[str, str], title: str, unit: str = "nats"
) -> go.Figure:
    """A row for each arm and a dot for each seed, in a panel for each column of `panels`."""
    long = frame.melt(["arm", "seed"], list(panels), var_name="panel").round(4)
    figure = px.scatter(
        long.assign(panel=long.panel.map(panels)),
        "value",
        "arm",
        color="arm",
        color_discrete_map=colours,
        facet_col="panel",
        hover_data="seed",
        labels={"value": unit, "arm": ""},
        title=title,
        height=170 + 30 * frame.arm.nunique(),
    )
    figure.update_yaxes(range=(-0.5, frame.arm.nunique() - 0.5))
    figure.update_traces(marker={"size": 9, "opacity": 0.7}, showlegend=False).update_xaxes(matches=None)
    return plots.tidy_facets(figure)


def histogram(buckets: pd.DataFrame, title: str) -> go.Figure:
    """Each side's share of tokens as bars, and the gap as a line, from one row of `by_bucket` a bucket."""
    figure = go.Figure(layout={"title": title, "xaxis": {"title": "training count r of the context"}})
    for side, shade in (("train", "#2F3640"), ("validation", "#BFAE94")):
        figure.add_bar(
            x=buckets.index, y=buckets[f"{side}_fraction"], name=f"{side} tokens", marker_color=shade
        )
    gaps = buckets.gap.drop("start")
    figure.add_scatter(x=gaps.index, y=gaps, name="gap", yaxis="y2", line_color=plots.BLUE)
    tallest, widest = buckets[["train_fraction", "validation_fraction"]].max(axis=None), gaps.abs().max()
    span = np.array([min(0, 1.5 * gaps.min() / widest), 1.05])  # of both axes, so that their zeros meet
    return figure.update_layout(
        xaxis_type="category",
        yaxis={"title": "share of tokens", "tickformat": ".0%", "range": span * tallest},
        yaxis2={
            "title": "gap (nats)",
            "overlaying": "y",
            "side": "right",
            "range": span * widest,
            "tickmode": "auto",
            "showgrid": False,
        },
        legend={"orientation": "h", "y": 1.1},
    )


def passage(tokens: Sequence[str], counts: Keys, losses: Mapping[str, ArrayLike], title: str) -> go.Figure:
    """`tokens` as running text: coloured by their contexts' `counts`, and then by each of `losses`."""
    words = [printable(token).replace("\n", "↵").strip() for token in tokens]
    widths = [max(len(token), 1) + 0.5 for token in tokens]
    starts, lines, x, line = [], [], 0.0, 0
    for width in widths:
        x, line = (0, line + 1) if x + width > LINE else (x, line)
        starts.append(x)
        lines.append(line)
        x += width
    colours = [
        BUCKET_COLOURS[BUCKETS[b]] if r >= 0 else "#ECEEF1"
        for r, b in zip(counts, bucket_of(counts), strict=True)
    ]
    heading = "Training count r of the token's context (red: never seen; purple to yellow: rare to common)"
    panels = {heading: ({"color": colours}, [f"r = {r}" if r >= 0 else "no context yet" for r in counts])}
    for name, given in losses.items():
        nats = np.round(np.asarray(given, float), 2)
        marker: dict[str, Any] = {"color": nats.tolist(), "coloraxis": "coloraxis"}
        panels[f"Loss {name}: mean {nats.mean():.2f}"] = (marker, [f"{n} nats" for n in nats])
    figure = make_subplots(len(panels), subplot_titles=list(panels), vertical_spacing=0.45 / (line + 2))
    layout = {
        "base": starts,
        "x": widths,
        "y": lines,
        "orientation": "h",
        "text": list(map(plots.text, words)),
    }
    for row, (marker, notes) in enumerate(panels.values(), 1):
        figure.add_bar(**layout, marker=marker | {"line_color": "white"}, hovertext=notes, row=row, col=1)
    inside = {"textposition": "inside", "insidetextanchor": "middle", "textangle": 0, "constraintext": "none"}
    figure.update_traces(
        **inside,
        textfont={"family": "monospace", "size": 12},
        hoverinfo="text",
        width=0.9,
        marker_line_width=1,
    )
    figure.update_xaxes(visible=False, range=(0, LINE)).update_yaxes(visible=False, autorange="reversed")
    scale = {
        "colorscale": "Greys",
        "cmin": 0,
        "cmax": WORST,
        "colorbar": {"title": "nats", "len": 0.65, "y": 0.3},
    }
    return figure.update_annotations(x=0, xanchor="left", font_size=13).update_layout(
        title=title,
        coloraxis=scale,
        barmode="overlay",
        showlegend=False,
        height=90 + len(panels) * (60 + 26 * line),
        margin={"l": 10, "b": 15},
    )


def table(frame: pd.DataFrame, index: bool = True) -> HTML:
    """`frame` to three decimals, with whole numbers grouped and blanks for what is undefined."""
    whole = frame.select_dtypes("number").columns[(frame.select_dtypes("number") % 1 == 0).all()]
    formats = dict.fromkeys(whole, "{:,.0f}".format)
    return HTML(
        frame.to_html(
            index=index,
            na_rep="",
            float_format="{:.3f}".format,
            formatters=formats,
            border=0,
            classes=NO_MATHS,
        )
    )
