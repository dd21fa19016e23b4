"""Look into a model at one position, with one disc turned over inside it; and a board to click on."""

from dataclasses import dataclass
from functools import partial

import ipywidgets
import numpy as np
from numpy.typing import NDArray
from torch import nn

from mechlib import plots
from mechlib.othello.boards import BoardProbe
from mechlib.othello.cases import Cases, changed, last_positions
from mechlib.othello.edits import NO_EDIT, Edit, edited_stream
from mechlib.othello.games import Games


@dataclass(frozen=True)
class Look:
    """A value for each square. `true` and `legal` follow the rules, on the changed board if there is one.

    `true` and `held` (what the probe reads) are in the "black" basis. `chances` are the model's.
    """

    true: NDArray[np.uint8]
    legal: NDArray[np.bool_]
    held: NDArray[np.uint8]
    chances: NDArray[np.floating]
    black_to_move: bool


def look(
    model: nn.Module, probe: BoardProbe, game: Games, edit: Edit = NO_EDIT, flip: int | None = None
) -> Look:
    """The end of one unfinished `game`. With `flip` (a square), `edit` turns that disc over in the model."""
    board, before = game.board, last_positions(game)
    after = before if flip is None else changed(before, board.square_bits[[flip]])
    case = Cases(game, np.array([flip or 0]), before, after)
    stream, logits = edited_stream(model, case, NO_EDIT if flip is None else edit, probe.layer)
    held = probe.read(stream)[0]
    if probe.basis == "mine" and not before.mine_is_black[0]:
        held = np.array([0, 2, 1], np.uint8)[held]
    chances = logits[0].softmax(-1).cpu().numpy()[board.square_tokens] * (board.square_tokens > 0)
    black_to_move = bool(before.mine_is_black[0] != before.passed[0])
    return Look(after.labels("black")[0], board.by_square(after.legal)[0], held, chances, black_to_move)


class Explorer(ipywidgets.VBox):
    """Step through one game. The board shows what `probe` reads; a click on a disc flips it in the model."""

    def __init__(self, model: nn.Module, probe: BoardProbe, game: Games, edit: Edit, moves: int = 1) -> None:
        self._look, self._game, self._edit = partial(look, model, probe), game, edit
        self.flip: int | None = None
        self.moves = ipywidgets.IntSlider(moves, 1, len(game.positions()), description="moves made")
        self.status, side = ipywidgets.Label(), {"width": "46px", "height": "46px", "padding": "0"}
        self.squares = [ipywidgets.Button(tooltip=name, layout=side) for name in game.board.names]
        for square, button in enumerate(self.squares):
            button.on_click(partial(self._click, square))
        self.moves.observe(lambda _change: self._show(None), "value")
        columns = {"grid_template_columns": f"repeat({game.size}, 48px)"}
        super().__init__([self.moves, ipywidgets.GridBox(self.squares, layout=columns), self.status])
        self._show(None)

    def _click(self, square: int, _button: ipywidgets.Button) -> None:
        if self._seen.true[square]:
            self._show(None if square == self.flip else square)

    def _show(self, flip: int | None) -> None:
        self.flip, names = flip, np.array(self._game.board.names)
        self._seen = seen = self._look(self._game.cut(self.moves.value), self._edit, flip)
        for square, button in enumerate(self.squares):
            chance, held = seen.chances[square], seen.held[square]
            button.description = "●" if held else f"{chance:.0%}" if chance >= 0.01 else ""
            button.style.text_color = "white" if held == 2 else "black"
            button.style.font_size = "40px" if held else "13px"
            button.style.button_color = "#C9DFA8" if seen.legal[square] else "#7FAE8B"
            wrong = plots.RED if held != seen.true[square] else "transparent"
            button.layout.border = f"3px solid {plots.PURPLE if square == flip else wrong}"
        top = np.sort(np.argsort(-seen.chances)[: seen.legal.sum()])
        flipped = "" if flip is None else f", {names[flip]} flipped"
        self.status.value = (
            f"{'Black' if seen.black_to_move else 'White'} to move{flipped}. "
            f"Legal: {' '.join(names[seen.legal]) or 'none'}. The model's: {' '.join(names[top]) or 'none'}."
        )
