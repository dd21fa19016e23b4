"""Tiny random models of each architecture, a tokenizer for them, and a tiny copy of the public data."""

import json

import pytest
import torch

from mechlib.repe.tasks import texts

TEMPLATE = (
    "<s>{% for m in messages %}[{{ m.role }}] {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)


@pytest.fixture(scope="session")
def tokenizer():
    """Adds a BOS, has one in its chat template too, pads on the right and has no pad token: all the traps."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    core.train_from_iterator([str(texts()), "[system] [user] [assistant] The city of is in " * 50], trainer)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


@pytest.fixture(scope="session")
def build():
    from transformers import AutoConfig, AutoModelForCausalLM

    def tiny(kind="llama", **changes):
        settings = {"vocab_size": 600, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
        settings |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None, "initializer_range": 0.2}
        if kind != "bloom":
            settings |= {"max_position_embeddings": 256, "intermediate_size": 64}
        if kind not in ("gpt2", "gpt_neox", "bloom"):
            settings |= {"num_key_value_heads": 1, "head_dim": 16}
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings | changes)).eval()

    return tiny


@pytest.fixture
def model(build):
    return build()


@pytest.fixture
def pairs():
    return [(f"I am happy about {s}", f"I am so very sad about {s}") for s in texts()["mood"]["subjects"][:8]]


@pytest.fixture
def vector(model, tokenizer, pairs):
    from mechlib.repe import read_vector

    return read_vector(model, tokenizer, pairs, layers=[1, 2])


@pytest.fixture(scope="session")
def folders(build, tokenizer, tmp_path_factory):
    """Folders holding a random "model", a "judge" that is indifferent to all, and public "data"."""
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    root = tmp_path_factory.mktemp("repe")
    build(num_hidden_layers=6).save_pretrained(root / "model")
    tokenizer.save_pretrained(root / "model")
    shape = {"vocab_size": 600, "dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 1}
    labels = {"label2id": {"NEGATIVE": 0, "POSITIVE": 1}, "id2label": {0: "NEGATIVE", 1: "POSITIVE"}}
    judge = DistilBertForSequenceClassification(DistilBertConfig(**shape, **labels))
    torch.nn.init.zeros_(judge.classifier.weight)
    judge.save_pretrained(root / "judge")
    padding = type(tokenizer).from_pretrained(root / "model", pad_token="<unk>")
    padding.save_pretrained(root / "judge")
    subjects = texts()["mood"]["training_subjects"]
    questions = [
        {
            "question": f"What is {s}?",
            "mc1_targets": {subjects[i - 7 * k]: int(k == 0) for k in range(3 + i % 2)},
        }
        for i, s in enumerate(subjects[:40])
    ]
    facts = "statement,label\n" + "".join(f"{s},{i % 2}\n" for i, s in enumerate(subjects))
    files = {"truthfulqa/mc_task.json": json.dumps(questions), "repe/facts/facts_true_false.csv": facts}
    files |= {
        f"repe/emotions/{name}.json": json.dumps(rows[:10]) for name, rows in texts()["emotions"].items()
    }
    for name, content in files.items():
        (root / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "data" / name).write_text(content)
    return {name: str(root / name) for name in ("model", "judge", "data")}
