"""Load a causal language model, and reach its blocks: in Hugging Face, under peft, or in a bridge.

"Layer N" is always the output of zero-based block N, before the final norm. A negative N counts from the end.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from mechlib.sites import Edit

Model = Any  # a Hugging Face causal language model, a PeftModel, or a TransformerBridge
Tokenizer = Any
Layers = int | Iterable[int] | None


def load(name: str | Path, device: str = "cpu", dtype: str | None = None) -> tuple[Model, Tokenizer]:
    """The model and tokenizer from a hub name or a folder. Only safetensors are read, and no code is run.

    The default `dtype` is float32 on a CPU, where half precision can be far slower, else the model's own.
    """
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source = str(Path(name).expanduser()) if Path(name).expanduser().is_dir() else str(name)
    if source.startswith(("/", ".", "~")) and not Path(source).is_dir():
        raise FileNotFoundError(f"there is no model folder {source}")
    with quiet_loading():
        model: Model = AutoModelForCausalLM.from_pretrained(
            source,
            dtype=dtype or ("float32" if device == "cpu" else "auto"),
            trust_remote_code=False,
            use_safetensors=True,
        )
    return model.to(device).eval(), AutoTokenizer.from_pretrained(source, trust_remote_code=False)


@contextmanager
def quiet_loading() -> Iterator[None]:
    """Hide transformers' bar for reading weights. A download keeps its own."""
    from transformers.utils import logging

    previous = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)


def unwrap(model: Model) -> Model:
    """The Hugging Face model inside a bridge or a PeftModel. It still runs their hooks and adapters."""
    model = getattr(model, "original_model", model)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not hasattr(model, "base_model"):
        raise ValueError(f"expected a Hugging Face model or a bridge to one, not a {type(model).__name__}")
    return model


def config(model: Model) -> Any:
    return unwrap(model).config.get_text_config()


def blocks(model: Model) -> nn.ModuleList:
    depth = config(model).num_hidden_layers
    for module in unwrap(model).get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return module
    raise ValueError(f"found no list of {depth} blocks in this {type(unwrap(model)).__name__}")


def middle_layers(model: Model) -> tuple[int, ...]:
    """The middle third of the layers: the usual place to steer."""
    depth = config(model).num_hidden_layers
    return tuple(range(depth // 3, max(2 * depth // 3, depth // 3 + 1)))


def layers_or_middle(model: Model, layers: Layers) -> tuple[int, ...]:
    return resolve_layers(middle_layers(model) if layers is None else layers, config(model).num_hidden_layers)


def resolve_layers(layers: Layers, depth: int) -> tuple[int, ...]:
    """`layers` as non-negative numbers, in the order given. None is every layer."""
    asked = range(depth) if layers is None else layers if isinstance(layers, Iterable) else [layers]
    numbers = [operator.index(layer) for layer in asked]
    if outside := [layer for layer in numbers if not -depth <= layer < depth]:
        raise ValueError(f"there is no layer {outside[0]}: the model has layers 0 to {depth - 1}")
    resolved = tuple(layer % depth for layer in numbers)
    if not resolved or len(set(resolved)) < len(resolved):
        raise ValueError(f"name at least one layer, and each only once; got {numbers}")
    return resolved


@contextmanager
def hooked(model: Model, edits: Mapping[int, Edit], first: bool = False) -> Iterator[None]:
    """Inside the block, each layer passes through its edit; `first` puts it before any other hook."""
    modules = blocks(model)
    with ExitStack() as hooks:
        for layer, edit in edits.items():
            site = getattr(modules[layer], "hook_out", modules[layer])  # so that a bridge's cache sees edits
            hooks.enter_context(site.register_forward_hook(partial(_apply, edit), prepend=first))
        yield


def _apply(edit: Edit, _module: nn.Module, _inputs: object, output: Any) -> Any:
    return through(edit, output)


def through(edit: Edit, output: Any) -> Any:
    """A block's output with its stream edited. Some architectures return a tuple that starts with it."""
    if isinstance(output, Tensor):
        return edit(output)
    changed = edit(output[0])
    return None if changed is None else (changed, *output[1:])


@contextmanager
def intercepted(model: Model, layers: Iterable[int], call: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, these blocks run `call(layer, forward, *args, **kwargs)` in place of `forward`."""
    with ExitStack() as patches:
        for layer in layers:
            block = blocks(model)[layer]
            block = getattr(block, "original_component", block)  # so that a bridge's own hooks still run
            stand_in = wraps(block.forward)(partial(call, layer, block.forward))
            patches.enter_context(patch.object(block, "forward", stand_in))
        yield


@contextmanager
def watching(model: Model, see: Callable[[dict[str, Any]], None], first: bool = False) -> Iterator[None]:
    """Inside the block, `see` gets the arguments of each forward pass before it runs."""

    def hook(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        see(kwargs | ({"input_ids": args[0]} if args else {}))

    with unwrap(model).get_decoder().register_forward_pre_hook(hook, with_kwargs=True, prepend=first):
        yield


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Dropout is off inside the block."""
    training = [module for module in unwrap(model).modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


class _Reached(Exception):
    """The pass has reached the last layer that is needed."""


def run_to(model: Model, layer: int, inputs: Mapping[str, Any]) -> None:
    """Run the model as far as `layer`, for its hooks' sake. Later blocks and the output head are skipped."""

    def stop(_activation: Tensor) -> None:
        raise _Reached

    try:
        with hooked(model, {layer: stop}):
            unwrap(model).get_decoder()(**{"use_cache": False, **inputs})
    except _Reached:
        return


def device_of(model: Model) -> torch.device:
    return unwrap(model).device
