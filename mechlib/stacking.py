"""Many models of one shape as one module, their weights stacked along a leading axis."""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap
from torch.nn import functional as F
from torch.optim import Optimizer


class Stack(nn.Module):
    """`live` holds the weights of the members numbered `rows`, which are those still being trained.

    `final` holds every member's weights, in float16, from the step at which it `stopped` (-1 until then).
    """

    rows: Tensor
    stopped: Tensor

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__()
        weights, _ = stack_module_state(list(models))
        self.names, self.templates = list(weights), (models[0], copy.deepcopy(models[0]))  # not submodules
        for layer in self.templates[1].modules():
            layer.__class__ = {nn.Linear: _Linear, nn.LayerNorm: _LayerNorm}.get(type(layer), type(layer))
        self.live = nn.ParameterList(weights.values())
        self.final = nn.ParameterList(w.detach().half() for w in weights.values()).requires_grad_(False)
        self.register_buffer("rows", torch.arange(len(models)))
        self.register_buffer("stopped", torch.full((len(models),), -1))
        self.register_load_state_dict_pre_hook(lambda _, state, *__: self.keep(range(len(state["rows"]))))

    def train(self, mode: bool = True) -> "Stack":
        for template in self.templates:
            template.train(mode)
        return super().train(mode)

    def weights(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self.live, strict=True))

    def mapped(self, function: Callable[..., Any], at_once: int) -> Callable[..., Any]:
        """`function(model, *inputs)` for each live member, `at_once` at a time, each on its own row."""
        mapped = vmap(partial(functional_call, _Call(self.templates[0], function)), chunk_size=at_once)
        return lambda *inputs: mapped(self._named(), inputs)

    def joined(self, function: Callable[..., Any], compiled: bool) -> Callable[..., Any]:
        """`function(model, *inputs)`, for a model whose layers take all live members' rows end to end.

        Unlike `mapped`, this compiles once for every number of members from two up.
        """
        call = _Call(self.templates[1], function)

        def run(weights: dict[str, Tensor], inputs: tuple[Tensor, ...]) -> Any:
            for weight in weights.values():  # with one unknown size in place of many, tracing is far quicker
                torch._check(weight.shape[0] == inputs[0].shape[0])
            return functional_call(call, weights, inputs)

        fast = torch.compile(run, dynamic=False) if compiled else run

        def on_members(*inputs: Tensor) -> Any:
            weights = {
                n: w.view_as(w) for n, w in self._named().items()
            }  # a parameter's shape would be fixed
            for tensor in (*weights.values(), *inputs) if compiled else ():
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
            return fast(weights, inputs)

        return on_members

    def _named(self) -> dict[str, Tensor]:
        return {f"model.{name}": weight for name, weight in self.weights().items()}

    def clip(self, limit: float) -> None:
        """Clip each member's gradient by its own norm."""
        gradients = [weight.grad for weight in self.live]
        norms = torch.stack([g.flatten(1).norm(dim=1) for g in gradients]).norm(dim=0)
        factors = (limit / (norms + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(factors.view(-1, *[1] * (gradient.ndim - 1)))

    @torch.no_grad()
    def stop(self, members: Sequence[int], step: int) -> None:
        """Make these members' weights final. They go on training until `keep` drops them."""
        chosen = torch.isin(self.rows, self.rows.new_tensor(members)).nonzero()[:, 0]
        self.stopped[self.rows[chosen]] = step
        for live, final in zip(self.live, self.final, strict=True):
            final[self.rows[chosen]] = live[chosen].half()

    def keep(self, places: Iterable[int], optimizers: Iterable[Optimizer] = ()) -> None:
        """Drop all but these places in `rows`, from the weights and from the optimizers' state."""
        kept = self.rows.new_tensor(list(places))
        self.rows = self.rows[kept]
        for weight in self.live:
            weight.data = weight.data[kept]
        for slots in (slots for optimizer in optimizers for slots in optimizer.state.values()):
            slots.update({name: value[kept] for name, value in slots.items() if value.ndim})
        torch.cuda.empty_cache()  # its blocks have the old sizes


class _Call(nn.Module):
    """`functional_call` swaps a module's weights only for its `forward`."""

    def __init__(self, model: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(self.model, *inputs)


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        output = input.reshape(self.weight.shape[0], -1, self.in_features) @ self.weight.mT
        return (output if self.bias is None else output + self.bias[:, None]).view(*input.shape[:-1], -1)


class _LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(self.weight.shape[0], -1, input.shape[-1])
        normed = F.layer_norm(rows, self.normalized_shape, eps=self.eps)
        return (normed * self.weight[:, None] + self.bias[:, None]).view(input.shape)
