"""One look for every figure. Importing this module makes it plotly's default."""

from html import escape

import plotly.graph_objects as go
import plotly.io as pio

# Okabe and Ito's colours, which readers with any kind of colour vision can tell apart.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY, YELLOW = PALETTE = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
    "#B8A800",
)
INK = "#20242A"
GREY = "#7A7F87"  # baselines and controls, and nothing else

_axis = {
    "gridcolor": "#ECEEF1",
    "linecolor": "#B6BBC3",
    "showline": True,
    "zeroline": False,
    "automargin": True,
}
pio.templates["mechlib"] = go.layout.Template(
    layout={
        "colorway": PALETTE,
        "colorscale": {"sequential": "Blues", "diverging": "RdBu"},
        "font": {"family": "Helvetica, Arial, sans-serif", "size": 13, "color": INK},
        "title": {"x": 0.01, "xanchor": "left", "font": {"size": 16}},
        "height": 420,
        "margin": {"l": 60, "r": 20, "t": 80, "b": 55},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "xaxis": _axis,
        "yaxis": _axis,
    }
)
pio.templates.default = "mechlib"


def text(value: object) -> str:
    """A user's or a model's words, safe to put in a figure: plotly reads tags, and TeX between dollars."""
    return escape(str(value), quote=False).replace("$", "&#36;")


def baseline(figure: go.Figure, y: float, label: str) -> go.Figure:
    """Draw a dashed line at `y` across every panel, with one entry in the legend."""
    line = {"color": GREY, "dash": "dash", "width": 1}
    figure.add_hline(y=y, line=line, opacity=1)
    return figure.add_scatter(x=[None], y=[None], mode="lines", line=line, name=label, showlegend=True)


def tidy_facets(figure: go.Figure) -> go.Figure:
    """Shorten plotly express's panel titles from "column=value" to "value"."""
    return figure.for_each_annotation(lambda note: note.update(text=note.text.split("=", 1)[-1]))
