"""Saving, combining and exporting vectors; real llama.cpp is the oracle where it is on PATH."""

import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from mechlib import repe


def test_a_saved_vector_keeps_everything_and_refuses_another_shape(
    build, tokenizer, pairs, folders, tmp_path
):
    vector = -3 * repe.read_vector(repe.load(folders["model"])[0], tokenizer, pairs, layers=[-2, 1])
    vector.save(tmp_path / "v.safetensors")
    loaded = repe.Vector.load(tmp_path / "v.safetensors")
    assert (loaded.layers, loaded.model_name, loaded.model_type) == ((4, 1), folders["model"], "llama")
    assert torch.equal(loaded.directions, vector.directions) and torch.equal(loaded.centres, vector.centres)
    for other in (build(), build(num_hidden_layers=6, hidden_size=16)):
        with pytest.raises(ValueError, match="with 6 layers of width 32"), repe.steer(other, loaded):
            pass
    (tmp_path / "cut").write_bytes((tmp_path / "v.safetensors").read_bytes()[:-9])
    for path in (tmp_path / "cut", f"{folders['model']}/model.safetensors"):
        with pytest.raises(ValueError, match="not a saved vector"):
            repe.Vector.load(path)


def test_arithmetic_and_the_random_control(vector):
    assert_close((2 * vector - vector * 0.5).directions, 1.5 * vector.directions)
    with pytest.raises(ValueError, match="same layers"):
        vector + vector.at(1)
    real, random = vector.directions, vector.randomised(1).directions
    assert_close(random @ random.T, real @ real.T, rtol=1e-4, atol=1e-4)
    assert torch.cosine_similarity(real, random).abs().max() < 0.6


@pytest.mark.parametrize(
    ("pairs", "method", "message"),
    [
        ([("a", "a")], "mean", "the same activations"),
        ([("a", "b")], "pca", "2 or more pairs"),
        ([], "mean", "1 or more pairs"),
        (["ab"], "mean", "pair 0 is not"),
        ([("a", "b")], "PCA?", "unknown method"),
    ],
)
def test_bad_pairs_name_their_cause(model, tokenizer, pairs, method, message):
    with pytest.raises(ValueError, match=message):
        repe.read_vector(model, tokenizer, pairs, method=method)


def test_gguf_keeps_sign_scale_and_layer(model, tokenizer, pairs, vector, tmp_path):
    (-2.5 * vector).export_gguf(tmp_path / "v.gguf")
    file = gguf.GGUFReader(tmp_path / "v.gguf")
    assert file.fields["general.architecture"].contents() == "controlvector"
    assert file.fields["controlvector.model_hint"].contents() == "llama"
    assert [tensor.name for tensor in file.tensors] == ["direction.1", "direction.2"]
    assert_close(torch.tensor(np.stack([t.data for t in file.tensors])), -2.5 * vector.directions)
    with pytest.raises(ValueError, match="layer 0"):
        repe.read_vector(model, tokenizer, pairs, layers=[0]).export_gguf(tmp_path / "w.gguf")


def write_llama(model, path):
    """`model` as GGUF, with a vocabulary of bytes."""
    settings, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(settings.max_position_embeddings)
    writer.add_embedding_length(settings.hidden_size)
    writer.add_block_count(settings.num_hidden_layers)
    writer.add_feed_forward_length(settings.intermediate_size)
    writer.add_head_count(settings.num_attention_heads)
    writer.add_head_count_kv(settings.num_key_value_heads)
    writer.add_layer_norm_rms_eps(settings.rms_norm_eps)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_token_types([2, 3, 3] + [6] * 256)
    writer.add_add_space_prefix(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, settings.num_hidden_layers)
    for name, weight in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates adjacent pairs, not two halves
            weight = weight.unflatten(0, (-1, 2, settings.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.skipif(not shutil.which("llama-debug"), reason="llama.cpp is not on PATH")
@torch.no_grad()
def test_llama_cpp_moves_the_logits_as_we_do(build, tmp_path):
    model = build(vocab_size=259)
    write_llama(model, tmp_path / "tiny.gguf")
    noise = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))
    vector = -1.5 * repe.Vector(noise, torch.zeros(2, 32), (3, 1), 4, model_type="llama")
    vector.export_gguf(tmp_path / "vector.gguf")

    def theirs(*options):
        exact = ["-t", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
        command = ["llama-debug", "-m", "tiny.gguf", "-p", "Hello", "--save-logits", *exact, *options]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, timeout=60)
        return torch.tensor(np.fromfile(tmp_path / "data" / "llamacpp-tiny.bin", dtype=np.float32))

    ids = torch.tensor([[1, *(3 + byte for byte in b"Hello")]])
    plain = model(ids).logits[0, -1]
    with repe.steer(model, vector):
        steered = model(ids).logits[0, -1]
    assert (steered - plain).abs().max() > 0.5
    assert_close(theirs(), plain, atol=1e-3, rtol=0)
    assert_close(theirs("--control-vector", "vector.gguf"), steered, atol=1e-3, rtol=0)
