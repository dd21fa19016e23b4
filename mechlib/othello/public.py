"""Open the public Othello-GPT checkpoint, whose weights have TransformerLens's legacy layout."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from mechlib.transformer import Shape, Transformer

REPOSITORY, FILE = "NeelNanda/Othello-GPT-Transformer-Lens", "synthetic_model.pth"
BUFFERS = ("attn.mask", "attn.IGNORE")


def load_public(path: str | Path | None = None) -> Transformer:
    """The 25M-parameter model from the Hugging Face hub, or a file of its layout. Only tensors are read."""
    path = _download() if path is None else Path(path).expanduser()
    with path.open("rb") as file:
        try:
            legacy = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError) as error:
            raise ValueError(f"{path} is truncated, or is not a torch file of tensors alone") from error
    if not (isinstance(legacy, Mapping) and all(isinstance(value, Tensor) for value in legacy.values())):
        raise ValueError(f"{path} is not a state dict")
    unread = {name: value.float() for name, value in legacy.items() if not str(name).endswith(BUFFERS)}
    try:
        model = Transformer.from_weights(*_convert(unread))
    except KeyError as error:
        raise ValueError(f"{path} is not in TransformerLens's legacy layout: it lacks {error}") from error
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{path} has weights whose shapes do not fit together: {error}") from error
    if unread:
        raise ValueError(f"{path} holds {next(iter(unread))}, which a model with folded LayerNorm does not")
    return model


def _download() -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(REPOSITORY, FILE))
    except OSError as error:
        raise OSError(f"could not fetch {FILE} from {REPOSITORY} on the hub; give the file's path") from error


def _convert(legacy: dict[str, Tensor]) -> tuple[Shape, dict[str, Tensor]]:
    """Our shape and weights. What is read is taken out of `legacy`."""
    (vocab, width), layers = legacy["embed.W_E"].shape, sum(name.endswith("attn.W_Q") for name in legacy)
    context, heads = len(legacy["pos_embed.W_pos"]), len(legacy["blocks.0.attn.W_Q"])
    classes, mlp_width = len(legacy["unembed.b_U"]), len(legacy["blocks.0.mlp.b_in"])
    weights = {"embed.weight": legacy.pop("embed.W_E"), "pos_embed.weight": legacy.pop("pos_embed.W_pos")}

    def put(name: str, weight: Tensor, bias: Tensor) -> None:
        weights[f"{name}.weight"], weights[f"{name}.bias"] = weight, bias

    for block in (f"blocks.{layer}" for layer in range(layers)):
        for x in "QKV":
            weight, bias = legacy.pop(f"{block}.attn.W_{x}"), legacy.pop(f"{block}.attn.b_{x}")
            put(f"{block}.attn.{x.lower()}", weight.mT.flatten(0, 1), bias.flatten())
        put(
            f"{block}.attn.o",
            legacy.pop(f"{block}.attn.W_O").flatten(0, 1).T,
            legacy.pop(f"{block}.attn.b_O"),
        )
        for x in ("in", "out"):
            put(f"{block}.mlp.{x}", legacy.pop(f"{block}.mlp.W_{x}").T, legacy.pop(f"{block}.mlp.b_{x}"))
        for x in ("ln1", "ln2"):
            put(f"{block}.{x}", torch.ones(width), torch.zeros(width))
    # Our read-out has no bias. A normalised stream sums to zero, so the all-ones direction can carry it.
    put("ln_final", torch.ones(width), torch.ones(width))
    unembed, bias = legacy.pop("unembed.W_U"), legacy.pop("unembed.b_U")
    weights["unembed.weight"] = (unembed - unembed.mean(0) + bias / width).T
    return Shape(vocab, classes, context, layers, width, heads, mlp_width), weights
