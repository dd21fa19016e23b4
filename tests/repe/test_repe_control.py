"""The three controllers, against plain reimplementations, and the faults that other libraries have had."""

import pytest
import torch
from torch.testing import assert_close

from mechlib import repe
from mechlib.repe.models import blocks
from mechlib.repe.prompts import encode, left_padded

CLOSE = {"atol": 5e-4, "rtol": 1e-3}
KINDS = ["llama", "qwen2", "gemma2", "mistral", "gpt_neox", "gpt2"]
MESSAGES = ["Describe a bus station at night.", "Hi.", "Describe an exam."]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def triples(tokenizer):
    return [
        tuple(repe.chat(tokenizer, m + i) for i in ("", " Be happy", " Be so very sad")) for m in MESSAGES
    ]


@pytest.fixture
def inputs(model, tokenizer, triples):
    return left_padded(encode(model, tokenizer, [plain for plain, _, _ in triples]), model.device)


def step_logits(model, inputs, **settings):
    asked = {
        "max_new_tokens": 4,
        "output_logits": True,
        "return_dict_in_generate": True,
        "eos_token_id": None,
    }
    return torch.stack(
        model.generate(**inputs, do_sample=False, pad_token_id=0, **asked | settings).logits, 1
    )


def hooks(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("operator", ["add", "piecewise", "project"])
def test_operators_follow_their_formulas(model, tokenizer, pairs, vector, operator, centred):
    texts, one = [text for pair in pairs for text in pair], vector.at(1)
    r, v = repe.collect(model, tokenizer, texts, [1])[:, 0], one.directions[0]
    dot = ((r - one.centres[0] * centred) @ v)[:, None]
    expected = {
        "add": r + 0.5 * v,
        "piecewise": r + 0.5 * dot.sign() * v,
        "project": r - 0.5 * dot * v / (v @ v),
    }
    with repe.steer(model, one, 0.5, operator, centred):
        assert_close(repe.collect(model, tokenizer, texts, [1])[:, 0], expected[operator], **CLOSE)


@pytest.mark.parametrize("kind", KINDS)
def test_strength_zero_changes_nothing_and_the_cache_and_the_batch_change_nothing(
    build, tokenizer, pairs, triples, inputs, kind
):
    model = build(kind)
    vector, plain = repe.read_vector(model, tokenizer, pairs), step_logits(model, inputs)
    short = {name: x[1:2, inputs["attention_mask"][1] == 1] for name, x in inputs.items()}
    for control in (
        lambda s: repe.steer(model, vector, s),
        lambda s: repe.steer(model, vector, s, "project", start=3),
        lambda s: repe.contrast(model, tokenizer, triples, s, [1, 2]),
    ):
        with control(0):
            unmoved = step_logits(model, inputs)
        assert torch.equal(unmoved[:, 0], plain[:, 0])
        assert_close(unmoved, plain, **CLOSE)  # the contrast's later steps round as a larger batch does
        with control(1):
            steered = step_logits(model, inputs)
            assert_close(step_logits(model, inputs, use_cache=False), steered, **CLOSE)
            assert_close(step_logits(model, short), steered[1:2], **CLOSE)
        assert (steered - plain)[:, 0].abs().amax(1).min() > 1e-3  # the first generated token too


def test_each_row_starts_at_its_own_token_with_either_padding(model, vector):
    ids, left = torch.arange(5, 17).view(2, 6), torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
    for mask, expected in ((left, [[4, 5], [3, 4, 5]]), (left.flip(1), [[4, 5], [1, 2, 3]])):
        plain = model(ids, attention_mask=mask).logits
        with repe.steer(model, vector, start=[4, 1]):
            moved = (model(ids, attention_mask=mask).logits != plain).any(-1) & mask.bool()
        assert [row.nonzero().flatten().tolist() for row in moved] == expected


def test_steering_the_reply_alone_reaches_its_first_token(model, vector, inputs):
    plain = step_logits(model, inputs)
    with repe.steer(model, vector, start=inputs["attention_mask"].sum(1) - 1):
        steered = step_logits(model, inputs)
        assert_close(step_logits(model, inputs, use_cache=False), steered, **CLOSE)
    assert (steered - plain)[:, 0].abs().amax(1).min() > 1e-3


def test_nothing_is_left_behind_even_after_an_exception(model, tokenizer, vector, triples, inputs):
    plain, before = model(**inputs).logits, (hooks(model), set(vars(model)), list(model.state_dict()))
    for control in (repe.steer(model, vector, start=1), repe.contrast(model, tokenizer, triples)):
        with pytest.raises(IndexError), control:
            assert list(model.state_dict()) == before[2]  # no wrapper stands in for any part
            model(torch.cat([inputs["input_ids"][:1], torch.tensor([[9999]])], 1))
    assert (hooks(model), set(vars(model)), list(model.state_dict())) == before
    assert not any("forward" in vars(block) for block in blocks(model))
    assert torch.equal(model(**inputs).logits, plain)


def test_hidden_states_show_the_edit(model, vector, inputs):
    plain = model(**inputs, output_hidden_states=True).hidden_states[2]
    with repe.steer(model, vector.at(1)):
        assert_close(
            model(**inputs, output_hidden_states=True).hidden_states[2], plain + vector.directions[0]
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_reads_steers_and_exports(model, tokenizer, pairs, vector, triples, dtype, tmp_path):
    half = repe.read_vector(model.to(dtype), tokenizer, pairs, [1, 2])
    assert torch.cosine_similarity(half.directions, vector.directions).min() > 0.98
    half.export_gguf(tmp_path / "v.gguf")
    with repe.steer(model, half, operator="piecewise"), repe.contrast(model, tokenizer, triples):
        assert len(repe.complete(model, tokenizer, [triples[0][0]], 2)) == 1


def three_streams(model, sequences, tail, strength, layers, recompute):
    """The published procedure: three whole sequences, block by block, with no cache."""
    states = [model.model.embed_tokens(torch.tensor([tokens])) for tokens in sequences]
    for layer, block in enumerate(model.model.layers):
        angles = [model.model.rotary_emb(x, torch.arange(x.shape[1])[None]) for x in states]
        states = [block(x, position_embeddings=angle) for x, angle in zip(states, angles, strict=True)]
        if layer in layers:
            change = strength * (states[1][:, -tail:] - states[2][:, -tail:])
            for x in states if recompute else states[:1]:
                x[:, -tail:] += change
    return model.lm_head(model.model.norm(states[0]))[0]


@pytest.mark.parametrize("recompute", [True, False])
def test_the_contrast_vector_is_the_three_stream_procedure(model, tokenizer, triples, recompute):
    reply = " It was a long day"
    sequences = encode(model, tokenizer, [prompt + reply for prompt in triples[0]])
    tail = len(tokenizer("</s>[assistant]\n" + reply, add_special_tokens=False)["input_ids"])
    expected = three_streams(model, sequences, tail, 0.7, (0, 2), recompute)
    with repe.contrast(model, tokenizer, triples, 0.7, [0, -2], recompute):
        assert_close(model(torch.tensor(sequences[:1])).logits[0], expected, **CLOSE)
        prompts = [plain for plain, _, _ in triples]
        scores = repe.score_replies(model, tokenizer, prompts, [reply] * 3)
    count = int(scores.tokens[0])
    wanted = expected[-count - 1 : -1].log_softmax(-1)[range(count), sequences[0][-count:]].sum()
    assert_close(scores.log_probability[0], wanted, **CLOSE)


def test_a_step_of_generation_runs_each_block_once_on_one_token(model, tokenizer, triples, inputs):
    shapes = []
    for block in blocks(model):
        block.mlp.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[:2]))
    with repe.contrast(model, tokenizer, triples, layers=[1]):
        step_logits(model, inputs)
    assert shapes[6:] == [(9, 1), (9, 1), (3, 1), (3, 1)] * 3  # past layer 1, only the plain stream


@pytest.mark.parametrize("recompute", [True, False])
@pytest.mark.parametrize(
    ("kind", "changes"), [("llama", {}), ("bloom", {}), ("gemma2", {"sliding_window": 3})]
)
def test_the_joint_pass_gives_what_separate_passes_do(
    build, tokenizer, pairs, triples, inputs, kind, changes, recompute
):
    model = build(kind, **changes)
    vector = repe.read_vector(model, tokenizer, pairs, [0, 2])
    longest_plain = [(negative, plain, positive) for plain, positive, negative in triples]
    ids = torch.tensor([encode(model, tokenizer, longest_plain[0])[0] + list(range(10, 17))])
    with (
        repe.steer(model, vector, start=[3, 9, 5]),
        repe.contrast(model, tokenizer, triples, 1, [1, 2], recompute),
    ):
        assert_close(step_logits(model, inputs), step_logits(model, inputs, use_cache=False), **CLOSE)
    with repe.contrast(model, tokenizer, longest_plain, 1, [1, 2], recompute), repe.steer(model, vector):
        cache = model(ids[:, :-7]).past_key_values
        later = [model(part, past_key_values=cache).logits for part in ids[:, -7:].split([1, 4, 2], 1)]
        whole = model(ids)
    assert_close(torch.cat(later, 1), whole.logits[:, -7:], **CLOSE)
    for ours, expected in zip(cache.layers, whole.past_key_values.layers, strict=True):
        assert_close((ours.keys, ours.values), (expected.keys, expected.values), **CLOSE)


@pytest.mark.parametrize("recompute", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_shared_prefixes_change_nothing_under_the_contrast(build, tokenizer, triples, kind, recompute):
    model, replies = build(kind), [" It was a long day", " It was", " It is late", " It", ""]
    asked = ([plain for plain, _, _ in triples for _ in replies], replies * len(triples))
    with repe.contrast(model, tokenizer, triples, 1, [1, 2], recompute):
        rows = repe.score_replies(model, tokenizer, *asked, layers=[2, 3], share=False)
        for batch_tokens in (40, 400):
            tree = repe.score_replies(model, tokenizer, *asked, [2, 3], batch_tokens)
            assert_close(tree.activations, rows.activations, **CLOSE)
        assert_close(
            repe.score_replies(model, tokenizer, *asked).log_probability, rows.log_probability, **CLOSE
        )


def test_the_contrast_vector_refuses_what_it_cannot_follow(model, tokenizer, triples):
    prompts = [triples[0][0]]
    with repe.contrast(model, tokenizer, triples):
        with pytest.raises(ValueError, match="does not begin with"):
            repe.complete(model, tokenizer, ["Another prompt"])
        with pytest.raises(ValueError, match="inputs_embeds"):
            model(inputs_embeds=torch.zeros(1, 3, 32))
        with pytest.raises(ValueError, match="beam search"):
            repe.complete(model, tokenizer, prompts, 3, num_beams=2)
        assert len(repe.complete(model, tokenizer, prompts, 3, num_beams=2, use_cache=False)) == 1
    nested = [(f"Go{more}.", f"Go on{more}.", f"Go off{more}.") for more in ("", ". Now")]
    with pytest.raises(ValueError, match="share=False"), repe.contrast(model, tokenizer, nested):
        repe.collect(model, tokenizer, ["Go.", "Go. Now."])
    with (
        pytest.raises(ValueError, match="must end alike"),
        repe.contrast(model, tokenizer, [("a", "b", "c")]),
    ):
        pass


def test_the_cascade_starts_as_the_edit_itself(model, tokenizer, vector):
    change = repe.cascade(model, tokenizer, MESSAGES, vector.at(1), 0.5)
    assert not change[:, 0].any()
    assert_close(change[:, 1], 0.5 * vector.directions[0].expand(3, -1), **CLOSE)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_bridge_reads_and_steers_as_its_model_does(build, tokenizer, pairs, triples, kind, tmp_path):
    from transformer_lens.model_bridge import TransformerBridge

    model = build(kind)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    bridge = TransformerBridge.boot_transformers(str(tmp_path), device="cpu")
    vector, prompts = repe.read_vector(model, tokenizer, pairs), [plain for plain, _, _ in triples]
    assert_close(repe.read_vector(bridge, tokenizer, pairs).directions, vector.directions, **CLOSE)
    ids = torch.tensor(encode(model, tokenizer, prompts[:1]))
    for control in (
        lambda m: repe.steer(m, vector, 2, start=2),
        lambda m: repe.contrast(m, tokenizer, triples, 1),
    ):
        with control(model), control(bridge):
            assert_close(bridge(ids), model(ids).logits, **CLOSE)
            assert repe.complete(bridge, tokenizer, prompts, 3) == repe.complete(model, tokenizer, prompts, 3)
            own = bridge.generate(ids, max_new_tokens=3, do_sample=False, verbose=False)
            assert torch.equal(own, model.generate(ids, max_new_tokens=3, do_sample=False, pad_token_id=0))


def test_lorra_moves_towards_the_contrast_and_saves_loads_and_merges(
    build, tokenizer, triples, inputs, tmp_path
):
    model, reply = build(), " It was"
    texts = [[triple[k] + reply for triple in triples] for k in range(3)]
    plain, positive, negative = (repe.collect(model, tokenizer, t, [2], at=[-3, -2, -1]) for t in texts)
    assert len(tokenizer(reply, add_special_tokens=False)["input_ids"]) >= 2
    settings = {"strength": 2, "layers": [2], "reply_tokens": 9, "steps": 40, "rate": 1e-2}
    adapted, history = repe.train_lorra(model, tokenizer, triples, [reply] * 3, **settings)
    wanted = plain + 2 * (positive - negative)
    after = repe.collect(adapted, tokenizer, texts[0], [2], at=[-3, -2, -1])
    assert (after - wanted).norm() < 0.7 * (plain - wanted).norm()
    assert history.losses[-1] < 0.7 * history.losses[0]
    trained = {
        name.split(".lora_")[0].split("layers.")[1]
        for name, _ in adapted.named_parameters()
        if "lora_" in name
    }
    assert trained == {f"{i}.self_attn.{part}_proj" for i in range(3) for part in "qv"}
    logits = adapted(**inputs).logits[:, -1]
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    merged = repe.load_adapter(build(), tmp_path).merge_and_unload()
    assert_close(merged(**inputs).logits[:, -1], logits, **CLOSE)
    assert [type(m) for m in merged.modules()] == [type(m) for m in build().modules()]
    assert torch.equal(adapted.unload()(**inputs).logits, build()(**inputs).logits)


@pytest.mark.parametrize("kind", KINDS)
def test_lorra_trains_on_a_models_own_replies(build, tokenizer, triples, kind):
    _, history = repe.train_lorra(build(kind), tokenizer, triples, reply_tokens=2, steps=3, rate=1e-3)
    assert history.losses[2] < history.losses[0]
