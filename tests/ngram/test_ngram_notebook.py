import json

import pytest
from notebooks import NotebookFailed, execute

# Tables that return nothing, and verdicts switched on although the runs are few and tiny.
NULL_MODEL = """
from mechlib.ngram.memory import Tables

real_read = Tables._read
Tables._read = lambda self, addresses: 0 * real_read(self, addresses)
judge = claims.judge
claims.suspended, claims.judge = None, lambda *given, unless, **numbers: judge(*given, **numbers)
"""


@pytest.fixture
def corpus(documents, tmp_path, monkeypatch):
    monkeypatch.setenv("MECHLIB_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "my corpus.jsonl"
    path.write_text("\n".join(json.dumps({"text": text}) for text in documents + documents[:2]))
    return str(path)


def test_every_rule_fails_on_tables_that_do_nothing(corpus, documents, tmp_path):
    namesake = tmp_path / "other" / "my corpus.jsonl"
    namesake.parent.mkdir()
    namesake.write_text("\n".join(json.dumps({"text": text[::-1]}) for text in documents))
    parameters = {"preset": "smoke", "corpus": corpus, "second_corpus": str(namesake)}
    result = execute("03_ngram_gap", tmp_path, parameters, {"setup": NULL_MODEL})
    assert result["claims"][8]["finding"].count("Test loss on my corpus.jsonl") == 2
    assert {claim["id"]: claim["verdict"] for claim in result["claims"]} == {
        f"NG-{n}": "differs" for n in range(1, 11)
    }
    assert result["inputs"]["documents"] == 42


def test_a_users_corpus_gets_the_core_verdicts_and_no_more_training(corpus, tmp_path):
    sizes = {
        "vocab": 300,
        "context": 16,
        "epoch_steps": 8,
        "epochs": 2,
        "test_rows": 64,
        "width": 16,
        "workers": 1,
    }
    result = execute("03_ngram_gap", tmp_path, {"corpus": corpus} | sizes)
    assert [claim["verdict"] == "untested" for claim in result["claims"]] == [False] * 4 + [True] * 6
    assert "raise test_rows" in result["claims"][4]["reason"]
    used = json.loads((tmp_path / "runs/03_ngram_gap.json").read_text())
    assert sum(key.startswith("ngram/") for key in used) == 5 * 3 + 1


def test_a_small_corpus_is_refused_before_training(corpus, tmp_path):
    with pytest.raises(NotebookFailed, match="my corpus.jsonl is too small: its train side gives"):
        execute("03_ngram_gap", tmp_path, {"corpus": corpus})
    assert not list((tmp_path / "cache").rglob("*.json"))
