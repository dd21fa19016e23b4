"""Figures for codes and tables of scores. A colour always means a sector; everything else is grey or ink."""

import itertools
import textwrap
from collections.abc import Mapping

import numpy as np
import pandas as pd
import plotly.express as px
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from mechlib import plots
from mechlib.groups.circuits import voters
from mechlib.groups.codes import code_sectors
from mechlib.groups.group import Group
from mechlib.stats import wilson

MOST_IN_LEGEND = 12


def sector_colours(group: Group) -> dict[str, str]:
    """A colour for each sector, and for each family (its first member's)."""
    palette = itertools.cycle(
        (plots.YELLOW, plots.BLUE, plots.RED, plots.GREEN, plots.PURPLE, plots.SKY, plots.ORANGE)
    )
    colours = {sector.name: next(palette) for sector in code_sectors(group)}
    families = {sector.family: colours[sector.name] for sector in reversed(code_sectors(group))}
    return colours | families | {"mixed": "#A9AFB8", "immature": "#E1E4E8"}


def share_bars(shares: pd.DataFrame, group: Group, title: str, x_title: str) -> go.Figure:
    """One stacked bar for each row of `shares`, whose index has two levels, and one for pure noise."""
    noise = {sector.name: sector.rank / (group.order - 1) for sector in code_sectors(group)}
    labels = [("noise", "–"), *shares.index]
    x = [[plots.text(label[level]).replace(" ", "<br>") for label in labels] for level in (0, 1)]
    shares, colours = shares.reindex(columns=list(noise)).round(3), sector_colours(group)
    bars = [
        go.Bar(x=x, y=[noise[name], *shares[name]], name=name, marker_color=colours[name]) for name in noise
    ]
    layout = {"barmode": "stack", "showlegend": len(bars) <= MOST_IN_LEGEND, "legend_title": "irrep"}
    figure = go.Figure(bars, layout | {"title": title, "xaxis": {"title": x_title, "tickangle": 0}})
    return figure.update_yaxes(title="share of the product code", range=[0, 1])


def score_grid(scores: pd.DataFrame, title: str, x_title: str, y_title: str, unit: str) -> go.Figure:
    """A table of numbers between 0 and 1, shaded. Either axis may have two levels."""

    def labels(index: pd.Index) -> list:
        levels = [
            [plots.text(label).replace("\n", "<br>") for label in index.get_level_values(i)]
            for i in range(index.nlevels)
        ]
        return levels if index.nlevels > 1 else levels[0]

    if scores.columns.nlevels == 1 and scores.shape[1] > 5:
        scores = scores.rename(columns=lambda name: textwrap.fill(name, 9))
    cells = go.Heatmap(
        z=scores.round(3).to_numpy().tolist(),
        x=labels(scores.columns),
        y=labels(scores.index),
        zmin=0,
        zmax=1,
        xgap=2,
        ygap=2,
        colorscale=[[0, "#F4F5F7"], [1, "#39424E"]],
        colorbar={"title": unit, "thickness": 12, "len": 160, "lenmode": "pixels"},
        texttemplate="%{z:.2f}",
        textfont={"size": 12},
    )
    figure = go.Figure(cells, {"title": title, "height": 200 + 26 * len(scores), "margin_b": 80})
    figure.update_xaxes(title=x_title, showgrid=False, showline=False)
    return figure.update_yaxes(title=y_title, showgrid=False, showline=False, autorange="reversed")


def sector_lines(curves: pd.DataFrame, group: Group, y: str, title: str) -> go.Figure:
    """Column `y` by "step", coloured by "sector" (ink for what is not one), with a panel for each "panel"."""
    rows = -(-curves.panel.nunique() // 3)
    colours = dict.fromkeys(curves.sector, plots.INK) | sector_colours(group)
    figure = px.line(
        curves.round(3),
        "step",
        y,
        color="sector",
        color_discrete_map=colours,
        title=title,
        facet_col="panel",
        facet_col_wrap=3,
        facet_col_spacing=0.05,
        facet_row_spacing=0.4 / rows,
        render_mode="svg",
        height=200 + 190 * rows,
    )
    figure.update_layout(
        showlegend=curves.sector.nunique() <= MOST_IN_LEGEND, legend_title=None, margin_t=105
    )
    return (
        plots.tidy_facets(figure)
        .update_xaxes(matches=None, showticklabels=True)
        .update_yaxes(range=[-0.03, 1.03])
    )


def site_bars(sites: pd.DataFrame, group: Group, title: str) -> go.Figure:
    """For rows of `site_table` indexed by circuit and site: each sector's part of the whole variance."""
    names = [sector.name for sector in code_sectors(group)]
    parts = sites[names].mul(sites.clustering, axis=0).round(3).reset_index()
    parts = parts.melt(["circuit", "site"], var_name="irrep", value_name="variance explained")
    rows = -(-parts.circuit.nunique() // 3)
    figure = px.bar(
        parts,
        "variance explained",
        "site",
        color="irrep",
        facet_col="circuit",
        facet_col_wrap=3,
        facet_col_spacing=0.04,
        range_x=[0, 1],
        color_discrete_map=sector_colours(group),
        title=title,
        height=150 + 220 * rows,
        facet_row_spacing=0.2 / rows,
    )
    figure.update_layout(showlegend=len(names) <= MOST_IN_LEGEND)
    return (
        plots.tidy_facets(figure)
        .update_yaxes(autorange="reversed", title=None)
        .update_xaxes(showticklabels=True)
    )


def rate_bars(rates: pd.DataFrame, group: Group, title: str) -> go.Figure:
    """Rows of `proportions` by optimizer and sector, with a row of panels for each "study"."""
    figure = px.bar(
        rates,
        "sector",
        "rate",
        color="sector",
        facet_col="optimizer",
        facet_row="study",
        hover_data=["count", "n"],
        error_y=rates.high - rates.rate,
        error_y_minus=rates.rate - rates.low,
        range_y=[0, 1.03],
        title=title,
        color_discrete_map=sector_colours(group),
        labels={"rate": "share of runs"},
        height=250 + 150 * rates.study.nunique(),
    )
    figure.update_traces(error_y={"color": plots.GREY, "thickness": 1, "width": 2})
    return plots.tidy_facets(figure).update_layout(showlegend=False).update_xaxes(title=None)


def kept_bars(kept: pd.Series, runs: pd.Series, title: str) -> go.Figure:
    """For each draw, the share of its `runs` that `kept` their irrep."""
    rate, (low, high) = kept / runs, np.transpose(list(map(wilson, kept, runs)))
    error = {"array": high - rate, "arrayminus": rate - low, "color": plots.INK, "thickness": 1}
    bars = go.Bar(
        x=list(rate.index), y=rate, error_y=error, marker_color=plots.GREY, width=0.4, showlegend=False
    )
    figure = go.Figure(bars, {"title": title, "xaxis_title": "drawn afresh", "height": 380})
    return figure.update_yaxes(title="share of runs", range=[0, 1.03])


def share_map(models: pd.DataFrame, shares: pd.DataFrame, group: Group, title: str) -> go.Figure:
    """Each family is a corner of a polygon, and each model the corners' mean, weighted by its shares."""
    family = pd.Series({sector.name: sector.family for sector in voters(group)})
    weights = shares[family.index].T.groupby(family, sort=False).sum().T
    corners = 1j * np.exp(-2j * np.pi * np.arange(weights.shape[1] + 1) / weights.shape[1])
    places = weights.div(weights.sum(axis=1), axis=0).to_numpy() @ corners[:-1]
    places += np.random.default_rng(0).uniform(-0.05, 0.05, (len(places), 2)) @ [1, 1j]  # to part the piles
    points = models.assign(x=places.real.round(3), y=places.imag.round(3))
    figure = px.scatter(
        points,
        "x",
        "y",
        color="sector",
        symbol="optimizer",
        hover_data=["seed", "circuit"],
        opacity=0.75,
        color_discrete_map=sector_colours(group),
        title=title,
        height=520,
        render_mode="svg",
    ).update_traces(marker_size=mark_size(len(points)))
    figure.add_scatter(
        x=corners.real, y=corners.imag, mode="lines", line={"color": plots.GREY, "width": 1}, showlegend=False
    )
    for name, corner in zip(weights, 1.24 * corners, strict=False):
        figure.add_annotation(x=corner.real, y=corner.imag, text=name, showarrow=False)
    return symbol_legend(figure).update_xaxes(visible=False).update_yaxes(visible=False, scaleanchor="x")


def mark_size(marks: int) -> int:
    return 10 if marks < 200 else 5


def symbol_legend(figure: go.Figure) -> go.Figure:
    """In a scatter by colour and symbol, list each colour and each symbol once, not every combination."""
    entries = {}
    for trace in figure.select_traces(lambda trace: trace.mode == "markers"):
        colour, symbol = trace.name.rsplit(", ", 1)
        entries[0, colour] = {"color": trace.marker.color, "symbol": "square"}
        entries[1, symbol] = {"color": plots.INK, "symbol": f"{trace.marker.symbol}-open"}
        trace.showlegend = False
    for (_, name), marker in sorted(entries.items()):
        figure.add_scatter(x=[None], y=[None], mode="markers", name=name, marker=marker | {"size": 10})
    return figure.update_layout(legend={"title": None, "itemclick": False, "itemdoubleclick": False})


def site_panel(
    shares: Mapping[str, float], scores: Mapping[str, float], group: Group, title: str
) -> go.Figure:
    """One site's shares beside the results of its interventions."""
    figure, colours = make_subplots(cols=2), sector_colours(group)
    figure.add_bar(
        x=list(shares), y=list(shares.values()), marker_color=[colours[n] for n in shares], row=1, col=1
    )
    greys = [plots.GREY if "random" in name else plots.INK for name in scores]
    figure.add_bar(x=list(scores), y=list(scores.values()), marker_color=greys, row=1, col=2)
    figure.update_layout(
        xaxis_title="irrep", yaxis_title="share", xaxis2_title="intervention", yaxis2_title="accuracy"
    )
    return figure.update_layout(title=title, showlegend=False).update_yaxes(range=[0, 1.03])
