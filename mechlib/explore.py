"""Controls for the explorer at the end of a notebook."""

from collections.abc import Callable

from ipywidgets import Output, ValueWidget, VBox


def explorer(show: Callable[..., object], **widgets: ValueWidget) -> VBox:
    """The widgets, over whatever `show(**their values)` displays each time that one of them changes.

    Unlike `ipywidgets.interactive`, it draws nothing at first. papermill answers what an `Output` captures
    on the socket where it awaits the cell's end, and can then miss that end and wait for ever.
    """
    output = Output()
    draw = output.capture(clear_output=True, wait=True)(show)
    for name, widget in widgets.items():
        widget.description = name
        widget.observe(lambda _: draw(**{key: each.value for key, each in widgets.items()}), "value")
    return VBox([*widgets.values(), output])
