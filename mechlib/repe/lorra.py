"""LoRRA: train low-rank adapters to do what the contrast vector does, with no extra passes afterwards."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from mechlib.repe.activations import gather
from mechlib.repe.contrasts import Triple, encode_triples
from mechlib.repe.control import check_strength
from mechlib.repe.models import Layers, Model, Tokenizer, config, layers_or_middle, unwrap
from mechlib.repe.prompts import Tokens
from mechlib.repe.replies import continuations
from mechlib.training import History, Job, generator, seeded, train, warm_up


def with_adapters(model: Model, last_layer: int, rank: int = 8, alpha: float = 16, seed: int = 0) -> Model:
    """A PeftModel around `model`: adapters on q and v (or the fused qkv) of the blocks up to `last_layer`."""
    from peft import LoraConfig, get_peft_model

    if unwrap(model) is not model:
        raise ValueError("LoRRA needs a plain Hugging Face model: not a bridge, nor one that has adapters")
    settings = LoraConfig(
        r=rank,
        lora_alpha=alpha,  # type: ignore[arg-type]
        layers_to_transform=list(range(last_layer + 1)),
        fan_in_fan_out=config(model).model_type == "gpt2",
        task_type="CAUSAL_LM",
    )
    with seeded(seed, "adapters"):
        return get_peft_model(model, settings).eval()


def train_lorra(
    model: Model,
    tokenizer: Tokenizer,
    triples: Sequence[Triple],
    replies: Sequence[str] | None = None,
    *,
    strength: float = 5.0,
    layers: Layers = None,
    reply_tokens: int = 64,
    steps: int = 70,
    batch: int = 16,
    rate: float = 3e-4,
    rank: int = 8,
    alpha: float = 16,
    seed: int = 0,
    job: Job | None = None,
) -> tuple[Model, History]:
    """Train adapters until `layers` match the frozen model's plus `strength` × (positive − negative).

    The loss is the L2 distance, from the prompt's last token through the first `reply_tokens` of the reply.
    Without `replies`, the frozen model writes its own. The adapters go into `model` itself; the PeftModel
    returned can `save_pretrained`, `merge_and_unload`, or `unload` them.
    """
    check_strength(strength)
    if min(steps, batch, reply_tokens) < 1:
        raise ValueError("steps, batch and reply_tokens must be positive")
    if replies is not None and len(replies) != len(triples):
        raise ValueError(f"{len(triples)} triples need as many replies, not {len(replies)}")
    numbers = layers_or_middle(model, layers)
    prompts = [streams for streams, _tail in encode_triples(model, tokenizer, triples, reply_tokens)]
    given = None if replies is None else tokenizer(list(replies), add_special_tokens=False)["input_ids"]
    adapted = with_adapters(model, max(numbers), rank, alpha, seed)
    targets: dict[int, tuple[Tokens, Tensor]] = {}  # each kept until its last use
    turns = -(-len(prompts) // batch)

    def activations(rows: list[int], stream: int, endings: list[Tokens]) -> Tensor:
        sequences = [prompts[i][stream] + ending for i, ending in zip(rows, endings, strict=True)]
        spans = [range(len(prompts[i][stream]) - 1, len(s)) for i, s in zip(rows, sequences, strict=True)]
        return gather(model, sequences, spans, numbers)

    @torch.no_grad()
    def prepare(rows: list[int]) -> None:
        with adapted.disable_adapter():
            if given is None:
                endings = continuations(model, tokenizer, [prompts[i][0] for i in rows], reply_tokens, batch)
            else:
                endings = [given[i][:reply_tokens] for i in rows]
            plain, positive, negative = (activations(rows, stream, endings) for stream in range(3))
        wanted = (plain + strength * (positive - negative)).split([len(ending) + 1 for ending in endings])
        targets.update(zip(rows, zip(endings, wanted, strict=True), strict=True))

    def loss_at(step: int) -> Tensor:
        epoch, turn = divmod(step, turns)
        order = torch.randperm(len(prompts), generator=generator(seed, "order", epoch))
        rows = order[turn * batch : (turn + 1) * batch].tolist()
        if new := [i for i in rows if i not in targets]:
            prepare(new)
        take = targets.pop if (epoch + 1) * turns >= steps else targets.__getitem__
        endings, wanted = zip(*map(take, rows), strict=True)
        return (activations(rows, 0, list(endings)) - torch.cat(wanted)).norm(dim=-1).mean()

    weights = nn.ParameterList(weight for weight in adapted.parameters() if weight.requires_grad)
    optimizer = torch.optim.AdamW(weights, lr=rate, weight_decay=0.0)
    try:
        with torch.enable_grad():
            history = train(
                weights, [(optimizer, warm_up(0))], loss_at, steps=steps, seed=seed, job=job or Job()
            )
    except BaseException:
        adapted.unload()
        raise
    return adapted, history


def load_adapter(model: Model, folder: str | Path) -> Model:
    """A PeftModel around `model`, with the adapters that `save_pretrained` wrote to `folder`."""
    from peft import PeftModel

    if not (Path(folder) / "adapter_model.safetensors").is_file():
        raise FileNotFoundError(f"{folder} holds no adapter_model.safetensors")
    return PeftModel.from_pretrained(model, str(folder))
