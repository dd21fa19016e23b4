"""Collected activations and scores, against Hugging Face's own pass over one text at a time."""

import copy
import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from mechlib import repe
from mechlib.repe.activations import gather
from mechlib.repe.batches import TREE_MODELS, batches
from mechlib.repe.models import blocks
from mechlib.repe.prompts import encode

TEXTS = ["The day was so long and grey", "The day was", "You", "The day was so fine", "The day was", "A bus"]
CLOSE = {"atol": 2e-4, "rtol": 1e-3}


@torch.no_grad()
def alone(model, tokens):
    """[token, layer, width] for every layer but the last, which Hugging Face reports after the final norm."""
    states = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.stack(states[1:-1], 2)[0]


@pytest.mark.parametrize("kind", [*TREE_MODELS, "bloom"])
def test_every_layout_gives_each_texts_own_last_token(build, tokenizer, kind):
    model = build(kind)
    expected = torch.stack([alone(model, tokenizer(text)["input_ids"])[-1] for text in TEXTS])
    for layout in ({}, {"batch_tokens": 6}, {"share": False}, {"share": False, "batch_tokens": 1}):
        assert_close(repe.collect(model, tokenizer, TEXTS, range(3), **layout), expected, **CLOSE)


@pytest.mark.parametrize("kind", ["mistral", "gemma2"])
def test_a_sliding_window_is_respected(build, tokenizer, kind):
    model = build(kind, sliding_window=3)
    expected = torch.stack([alone(model, tokenizer(text)["input_ids"])[-1] for text in TEXTS])
    assert_close(repe.collect(model, tokenizer, TEXTS, range(3)), expected, **CLOSE)


def test_any_prefix_tree_equals_separate_passes(build):
    model = build()

    @settings(max_examples=20, deadline=None)
    @given(
        st.lists(st.lists(st.integers(3, 5), min_size=1, max_size=6), min_size=1, max_size=7),
        st.integers(1, 20),
    )
    def holds(sequences, budget):
        found = gather(model, sequences, [range(len(s)) for s in sequences], range(3), budget)
        assert_close(found, torch.cat([alone(model, s) for s in sequences]), **CLOSE)

    holds()


def test_a_shared_prefix_is_computed_once_and_batches_do_not_grow(model):
    sequences = [[7] * 30 + [i, i] for i in range(10, 510)]
    [whole] = batches(model, sequences[:50])
    assert whole.inputs["input_ids"].numel() == 30 + 2 * 50
    assert max(batch.inputs["input_ids"].numel() for batch in batches(model, sequences, 100)) <= 100


def test_later_layers_and_the_head_never_run(model, tokenizer):
    for module in (blocks(model)[2], model.lm_head):
        module.register_forward_pre_hook(lambda *_: pytest.fail("ran too far"))
    found = repe.collect(model, tokenizer, TEXTS, [1])
    assert found.untyped_storage().nbytes() == len(TEXTS) * 32 * 4


def test_the_last_layer_is_read_before_the_final_norm_and_negative_layers_count_back(model, tokenizer):
    found = repe.collect(model, tokenizer, TEXTS[:1], [-1, 0, -2])[0]
    states = model(**tokenizer(TEXTS[0], return_tensors="pt"), output_hidden_states=True).hidden_states
    assert_close(model.model.norm(found[0]), states[-1][0, -1], **CLOSE)
    assert not torch.allclose(found[0], states[-1][0, -1], atol=0.1)
    assert_close(found[1:], torch.stack([states[1][0, -1], states[3][0, -1]]), **CLOSE)


def test_positions_are_each_texts_own(model, tokenizer):
    each = [alone(model, tokenizer(text)["input_ids"]) for text in TEXTS[:2]]
    same = repe.collect(model, tokenizer, TEXTS[:2], range(3), at=[1, -2])
    assert_close(same, torch.stack([x[[1, -2]] for x in each]), **CLOSE)
    own = repe.collect(model, tokenizer, TEXTS[:2], range(3), at=[[4], [0]])
    assert_close(own[:, 0], torch.stack([each[0][4], each[1][0]]), **CLOSE)


def test_a_chat_template_gets_one_bos(model, tokenizer):
    prompt = repe.chat(tokenizer, "Hello", "Hi")
    assert tokenizer(prompt)["input_ids"][:2] == [1, 1]
    assert [tokens.count(1) for tokens in encode(model, tokenizer, [prompt, "Hello"])] == [1, 1]


def test_chat_serves_templates_without_a_system_role_and_models_without_a_template(tokenizer):
    other = copy.deepcopy(tokenizer)
    other.chat_template = (
        "{% if messages[1] %}{{ raise_exception('no') }}{% endif %}{{ messages[0].content }}>"
    )
    assert repe.chat(other, "Hello", "Hi", "Be brief.") == "Be brief.\n\nHello>Hi"
    other.chat_template = None
    assert repe.chat(other, "Hello", "Hi") == "User: Hello\nAssistant: Hi"


def test_dropout_is_off_while_reading_and_on_again_afterwards(build, tokenizer):
    model = build("gpt2").train()
    assert_close(repe.collect(model, tokenizer, TEXTS), repe.collect(model, tokenizer, TEXTS))
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": ["a", "day " * 300]}, r"text 1 has \d+ tokens; the context length is 256"),
        ({"texts": ["a", ""]}, "text 1 is empty"),
        ({"texts": "one string"}, "a list of one or more"),
        ({"layers": [4]}, "no layer 4"),
        ({"layers": [3, -1]}, "only once"),
        ({"at": -5}, r"text \d has \d tokens, so none at position -5"),
    ],
)
def test_bad_requests_name_their_cause(model, tokenizer, arguments, message):
    with pytest.raises(ValueError, match=message):
        repe.collect(model, tokenizer, **{"texts": TEXTS} | arguments)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "bloom"])
@pytest.mark.parametrize("share", [True, False])
def test_reply_scores_equal_the_models_own_loss(build, tokenizer, kind, share):
    model, prompts, replies = (
        build(kind),
        ["The day", "The day", "You"],
        [" was long", " was so", " see a bus"],
    )
    scores = repe.score_replies(model, tokenizer, prompts, replies, layers=[1], share=share)
    for i, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        ids = tokenizer(prompt + reply, return_tensors="pt")["input_ids"]
        labels = ids.clone()
        labels[:, : len(tokenizer(prompt)["input_ids"])] = -100
        assert_close(-scores.log_probability[i] / scores.tokens[i], model(ids, labels=labels).loss, **CLOSE)
        assert_close(scores.activations[i, 0], alone(model, ids[0].tolist())[-1, 1], **CLOSE)


def test_a_scan_scores_every_token_and_keeps_text_as_text(model, tokenizer, vector):
    text = " café <b>$x$</b> 🙂"
    found = repe.scan(model, tokenizer, vector, text, prompt="The day")
    assert "".join(found.tokens) == text
    activations = alone(model, tokenizer("The day" + text)["input_ids"])[-len(found.tokens) :, 1:]
    assert_close(found.scores, vector.score(activations), **CLOSE)
    assert "<b>" not in repe.coloured(["<b>"], torch.ones(1))


def test_loading_runs_no_code_and_unpickles_nothing(model, folders, tmp_path):
    assert repe.load(folders["model"])[0].dtype == torch.float32
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(OSError, match="safetensors"):
        repe.load(tmp_path)
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    remote = {"model_type": "own", "auto_map": {"AutoConfig": "code.C", "AutoModelForCausalLM": "code.M"}}
    (tmp_path / "config.json").write_text(json.dumps(remote))
    with pytest.raises(ValueError, match="custom code"):
        repe.load(tmp_path)
    assert not Path(tmp_path / "ran").exists()
    with pytest.raises(FileNotFoundError, match="no model folder"):
        repe.load(tmp_path / "absent")
