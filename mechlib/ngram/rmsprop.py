"""RMSProp whose step costs only the rows that the batch touched."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class SparseRMSProp(Optimizer):
    """RMSProp, bias-corrected by the global step, for the gradients of `F.embedding(sparse=True)`.

    Under the dense update a row without a gradient does not move, and its mean square only decays. So the
    decay can wait until the row is next touched: the result is the dense one's, up to rounding.
    """

    def __init__(self, params: Iterable[Tensor], lr: float, beta2: float = 0.999, eps: float = 1e-10) -> None:
        super().__init__(params, {"lr": lr, "beta2": beta2, "eps": eps})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for table in group["params"]:
                if table.grad is not None:
                    self._update(table, table.grad, group["lr"], group["beta2"], group["eps"])

    def _update(self, table: Tensor, gradient: Tensor, rate: float, beta2: float, eps: float) -> None:
        state = self.state[table]
        if not state:
            state["step"], state["square"] = torch.zeros(()), torch.zeros_like(table)
            state["touched"] = table.new_zeros(len(table))  # the step at which each row was last updated
        step = state["step"].add_(1).item()
        rows, place = gradient._indices()[0].unique(return_inverse=True)
        summed = table.new_zeros(len(rows), table.shape[1]).index_add_(0, place, gradient._values())
        decay = beta2 ** (step - state["touched"].index_select(0, rows).double())
        square = state["square"].index_select(0, rows).mul_(decay.to(table.dtype)[:, None])
        square.addcmul_(summed, summed, value=1 - beta2)
        state["square"].index_copy_(0, rows, square)
        state["touched"].index_fill_(0, rows, step)
        scale = square.div_(1 - beta2**step).sqrt_().add_(eps)
        table.index_copy_(0, rows, table.index_select(0, rows).addcdiv_(summed, scale, value=-rate))
