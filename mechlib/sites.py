"""Read and edit activations by their TransformerLens names, in our models and in a bridge alike."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn

Edit = Callable[[Tensor], Tensor | None]


@contextmanager
def edited(model: nn.Module, edits: Mapping[str, Edit]) -> Iterator[None]:
    """Inside the block, each site's activation passes through its edit (which may return None, to only look).

    The sites `attn.hook_q`, `hook_k`, `hook_v` and `hook_z` are seen as [batch, pos, head × head_width].
    """
    with ExitStack() as hooks:
        for name, edit in edits.items():
            site = _site(model, name)
            if name.endswith("hook_resid_mid") and not isinstance(site, nn.Identity):
                edit = _past_the_mlp(edit, _site(model, name.replace("_mid", "_post")), hooks)
            hooks.enter_context(site.register_forward_hook(partial(_apply, name, edit)))
        yield


@contextmanager
def recorded(
    model: nn.Module, names: Iterable[str], keep: Callable[[Tensor], Tensor] = lambda x: x
) -> Iterator[dict[str, Tensor]]:
    """Inside the block, the dict holds `keep(activation)` from each site's latest call."""
    seen: dict[str, Tensor] = {}

    def store(name: str, activation: Tensor) -> None:
        seen[name] = keep(activation).detach()

    with edited(model, {name: partial(store, name) for name in names}):
        yield seen


def _site(model: nn.Module, name: str) -> nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError:
        known = [n for n, _ in model.named_modules() if n.startswith("blocks.0.") and ".hook_" in n]
        raise ValueError(f"the model has no site {name!r}; its first block has {', '.join(known)}") from None


def _past_the_mlp(edit: Edit, resid_post: nn.Module, hooks: ExitStack) -> Edit:
    """A bridge's `hook_resid_mid` feeds only the MLP, so add the edit to the stream that goes round it."""
    changes: list[Tensor] = []

    def remember(activation: Tensor) -> Tensor | None:
        before = activation.clone()
        after = edit(activation)
        changes[:] = [] if after is None else [after - before]
        return after

    hooks.enter_context(resid_post.register_forward_hook(lambda _m, _i, x: sum(changes, x), prepend=True))
    return remember


def _apply(name: str, edit: Edit, _module: nn.Module, _inputs: object, output: Tensor) -> Tensor | None:
    changed = edit(output if name.endswith("hook_pattern") else output.flatten(2))
    return None if changed is None else changed.reshape(output.shape)
