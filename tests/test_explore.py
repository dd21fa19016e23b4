from ipywidgets import Dropdown, IntSlider

from mechlib.explore import explorer


def test_controls_draw_on_a_change_and_not_before():
    seen, side, row = [], Dropdown(options=["a", "b"]), IntSlider(3)
    explorer(lambda **values: seen.append(values), side=side, row=row)
    assert seen == []
    side.value, row.value = "b", 4
    assert seen == [{"side": "b", "row": 3}, {"side": "b", "row": 4}]
