"""The reading vector: fit it from contrast pairs, combine it, save it, and export it to llama.cpp."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import safetensors.torch
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional as F

from mechlib.files import write_bytes
from mechlib.repe.activations import collect
from mechlib.repe.batches import BATCH_TOKENS
from mechlib.repe.directions import Paired, check_method, fit_directions, margins
from mechlib.repe.models import Layers, Model, Tokenizer, config, layers_or_middle, resolve_layers, unwrap
from mechlib.training import generator

Pair = tuple[str, str]
"""A positive text and a negative one."""


@dataclass(frozen=True, eq=False)
class Vector:
    """A direction for each of `layers`, in a model of `depth` layers.

    As fitted, a direction's length is the mean gap between the two classes along it, whatever the method:
    strength 1 moves an activation by one such gap. `centres` lie midway between the classes.
    """

    directions: Float[Tensor, "layer width"] = field(repr=False)
    centres: Float[Tensor, "layer width"] = field(repr=False)
    layers: tuple[int, ...]
    depth: int
    model_name: str = ""
    model_type: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", resolve_layers(self.layers, self.depth))
        if self.directions.shape[:-1] != (len(self.layers),) or self.centres.shape != self.directions.shape:
            raise ValueError(f"{len(self.layers)} layers need as many directions and centres, of one width")
        if not (self.directions.isfinite().all() and self.centres.isfinite().all()):
            raise ValueError("a vector must be finite")

    @classmethod
    def fit(
        cls, model: Model, pairs: Paired, layers: Layers, method: str = "mean", seed: int = 0
    ) -> "Vector":
        """The vector for activations that are already collected at `layers`."""
        units, settings = fit_directions(pairs, method, seed), config(model)
        gaps = margins(units, pairs).mean(0).abs()
        if not gaps.any():
            raise ValueError("the positive and negative texts have the same activations at the token read")
        depth, names = settings.num_hidden_layers, (unwrap(model).name_or_path, settings.model_type)
        return cls(units * gaps[:, None], pairs.mean((0, 1)), resolve_layers(layers, depth), depth, *names)

    def check(self, model: Model) -> None:
        """Refuse a model of another shape."""
        depth, width = config(model).num_hidden_layers, config(model).hidden_size
        if (depth, width) != (self.depth, self.directions.shape[1]):
            raise ValueError(
                f"this vector is for {self.model_name or 'a model'} with {self.depth} layers of width "
                f"{self.directions.shape[1]}; the model has {depth} of width {width}"
            )

    def at(self, layers: Layers) -> "Vector":
        """The vector at some of its layers."""
        numbers = resolve_layers(layers, self.depth)
        if absent := [layer for layer in numbers if layer not in self.layers]:
            raise ValueError(f"the vector has no layer {absent[0]}; it has {list(self.layers)}")
        rows = [self.layers.index(layer) for layer in numbers]
        return replace(self, directions=self.directions[rows], centres=self.centres[rows], layers=numbers)

    def score(self, activations: Float[Tensor, "... layer width"]) -> Float[Tensor, "... layer"]:
        """The position along each direction. The classes that it was fitted on average +1 and -1."""
        along = ((activations - self.centres) * F.normalize(self.directions, dim=-1)).sum(-1)
        return 2 * along / self.directions.norm(dim=-1).clamp(min=1e-12)

    def randomised(self, seed: int = 0) -> "Vector":
        """A control: one random rotation of all layers, which keeps their lengths and mutual angles."""
        basis, coordinates = torch.linalg.qr(self.directions.T)
        noise = torch.randn(basis.shape, generator=generator(seed, "random vector"))
        rotated, triangle = torch.linalg.qr(noise)
        return replace(self, directions=(rotated * triangle.diagonal().sign() @ coordinates).T)

    def __mul__(self, factor: float) -> "Vector":
        return replace(self, directions=self.directions * factor)

    __rmul__ = __mul__

    def __neg__(self) -> "Vector":
        return self * -1

    def __add__(self, other: "Vector") -> "Vector":
        if (other.depth, other.layers, other.centres.shape) != (self.depth, self.layers, self.centres.shape):
            raise ValueError("only vectors for the same layers of models of one shape can be combined")
        centres = (self.centres + other.centres) / 2
        return replace(self, directions=self.directions + other.directions, centres=centres)

    def __sub__(self, other: "Vector") -> "Vector":
        return self + -other

    def save(self, path: str | Path) -> None:
        """Write a safetensors file, with the model's name and shape in its metadata."""
        about = {name: getattr(self, name) for name in ("layers", "depth", "model_name", "model_type")}
        tensors = {"directions": self.directions.contiguous(), "centres": self.centres.clone()}
        write_bytes(Path(path), safetensors.torch.save(tensors, {"mechlib.vector": json.dumps(about)}))

    @classmethod
    def load(cls, path: str | Path) -> "Vector":
        try:
            with safetensors.safe_open(path, "pt") as file:
                about = json.loads(file.metadata()["mechlib.vector"])
                return cls(file.get_tensor("directions").clone(), file.get_tensor("centres").clone(), **about)
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a saved vector, or is damaged ({error})") from error

    def export_gguf(self, path: str | Path) -> None:
        """Write a control vector for llama.cpp, where `--control-vector` acts as `steer` at strength 1."""
        import gguf

        if 0 in self.layers:
            raise ValueError("llama.cpp cannot steer layer 0; leave it out with vector.at(...)")
        writer = gguf.GGUFWriter(path, "controlvector")
        writer.add_string("controlvector.model_hint", self.model_type or "unknown")
        writer.add_uint32("controlvector.layer_count", len(self.layers))
        for layer, direction in zip(self.layers, self.directions.float().contiguous().numpy(), strict=True):
            writer.add_tensor(f"direction.{layer}", direction)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def read_vector(
    model: Model,
    tokenizer: Tokenizer,
    pairs: Sequence[Pair],
    layers: Layers = None,
    method: str = "mean",
    at: int = -1,
    seed: int = 0,
    batch_tokens: int = BATCH_TOKENS,
) -> Vector:
    """The vector from negative texts to positive ones at token `at`, by default in the middle layers."""
    check_method(method, len(pairs))
    numbers = layers_or_middle(model, layers)
    found = collect(model, tokenizer, flattened(pairs), numbers, at, batch_tokens)
    return Vector.fit(model, found.unflatten(0, (-1, 2)), numbers, method, seed)


def flattened(pairs: Sequence[Pair]) -> list[str]:
    """The texts of `pairs`, each positive before its negative."""
    for i, pair in enumerate(pairs):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(f"pair {i} is not a (positive, negative) pair of texts: {pair!r:.60}")
    return [text for pair in pairs for text in pair]
