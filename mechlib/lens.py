"""Open one of our Transformers in TransformerLens."""

from typing import Any

import torch

from mechlib.transformer import Transformer


def to_lens(model: Transformer) -> Any:
    """A `TransformerBridge` in evaluation mode, with a copy of `model`'s weights and the same logits."""
    from transformer_lens.config import TransformerBridgeConfig
    from transformer_lens.model_bridge import TransformerBridge

    shape, device = model.shape, model.unembed.weight.device
    config = TransformerBridgeConfig(
        d_model=shape.width,
        d_head=shape.width // shape.heads,
        n_heads=shape.heads,
        n_layers=shape.layers,
        n_ctx=shape.context,
        d_vocab=shape.vocab,
        d_vocab_out=shape.classes,
        d_mlp=shape.mlp_width,
        act_fn="gelu",
        normalization_type="LN",
        device=str(device),
    )
    with torch.random.fork_rng(devices=[]):
        bridge = TransformerBridge.boot_native(config)
    bridge.load_state_dict(model.state_dict() | {"unembed.bias": torch.zeros(shape.classes)})
    return bridge.eval()
