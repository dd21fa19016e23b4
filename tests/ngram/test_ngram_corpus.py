import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mechlib.locations import MissingData
from mechlib.ngram import corpus as corpus_module
from mechlib.ngram.corpus import cut, from_documents, load_corpus, split
from mechlib.ngram.text import BREAK, TooSmall, shrunk_to_fit, tokenize, train_tokenizer


def test_a_folder_and_json_lines_are_one_corpus_however_saved(tmp_path):
    texts = ["Один\nдва", "三四\u2028五", "café"]
    (tmp_path / "folder/.git").mkdir(parents=True)
    (tmp_path / "folder/.git/ignored.txt").write_text("hidden")
    (tmp_path / "folder/picture.png").write_bytes(b"\x89\xff")
    for name, text in zip(["a.txt", "b.TXT", "c.md", "empty.txt"], [*texts, ""], strict=True):
        (tmp_path / "folder" / name).write_text(text + "\n", encoding="utf-8-sig", newline="\r\n")
    lines = [
        json.dumps({"id": 1, "Text": text.replace("é", "e\u0301")}, ensure_ascii=False) for text in texts
    ]
    (tmp_path / "lines.jsonl").write_text("\n\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    folder, jsonl = load_corpus(tmp_path / "folder"), load_corpus(str(tmp_path / "lines.jsonl"))
    assert folder.documents() == jsonl.documents() == texts
    assert folder.fingerprint == jsonl.fingerprint != from_documents("other", texts[1:]).fingerprint


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café au lait".encode("latin-1"), "not UTF-8 .at byte 3"),
        ("a.txt", "plain".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", b" \n", "holds no text"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', r"line 2 .*\['body'\]"),
        ("a.jsonl", b'{"text": null}', "line 1 is not an object with a string"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3 is not JSON"),
        ("a.jsonl", b'{"text": "\\ud800"}', "surrogate"),
        ("a.json", b'[\n{"text": "a"}\n]', "one object a line"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_corpus(tmp_path / name)


def test_absent_empty_and_oversized_input(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="sotu or novels"):
        load_corpus("sotuu")
    with pytest.raises(ValueError, match="holds no file"):
        load_corpus(tmp_path)
    monkeypatch.setenv("MECHLIB_DATA", str(tmp_path))
    with pytest.raises(MissingData, match="ELTeC"):
        load_corpus("novels").documents()
    monkeypatch.setattr(corpus_module, "MAX_BYTES", 5)
    (tmp_path / "a.txt").write_text("too long")
    with pytest.raises(ValueError, match="8 bytes, and the limit is 5"):
        load_corpus(tmp_path)


@given(st.text("ab \n字", max_size=200), st.integers(1, 30))
def test_cutting_loses_nothing(text, size):
    pieces = list(cut(text, size))
    assert "".join(pieces) == text
    assert all(0 < len(piece) <= size for piece in pieces)


def test_documents_go_to_one_side_whole_and_once(documents):
    sides = split(documents + documents[::-1] + [text.replace(" ", "\n") for text in documents])
    texts = {side: [text for _, text in passages] for side, passages in sides.items()}
    assert sorted(sum(texts.values(), [])) == sorted(documents)
    assert 4 <= len(texts["validation"]) <= 5
    assert 4 <= len(texts["test"]) <= 5
    assert max(map(documents.index, texts["validation"])) > 10  # at random, not the first ones


def test_one_long_file_is_split_into_contiguous_blocks(documents):
    whole = "\n".join(documents)
    blocks = sorted(passage for side in split([whole]).values() for passage in side)
    assert len(blocks) >= 100
    assert "".join(text for _, text in blocks) == whole


def test_the_tokenizer_sees_only_the_training_side(text, documents):
    held_out = {passage for side in ("validation", "test") for _, passage in split(documents)[side]}
    marked = [document.replace("a", "z") if document in held_out else document for document in documents]
    before, after = tokenize(text), tokenize(replace(text, corpus=from_documents("marked", marked)))
    assert before.tokenizer.get_vocab() == after.tokenizer.get_vocab()
    assert np.array_equal(before.rows["train"], after.rows["train"])
    assert not np.array_equal(before.rows["test"], after.rows["test"])


def test_each_row_comes_from_the_document_that_it_names(text, documents):
    data = tokenize(text)
    for row, number in zip(data.rows["test"].tolist(), data.documents["test"], strict=True):
        assert data.tokenizer.decode(row[: [*row, BREAK].index(BREAK)]) in documents[number]


@given(st.text(max_size=40))
def test_any_script_survives_the_tokenizer(sample):
    tokenizer, sample = train_tokenizer(["天地玄黄宇宙洪荒" * 5], 270), sample + "<|break|>"
    ids = tokenizer.encode(sample).ids
    assert BREAK not in ids
    assert tokenizer.decode(ids) == sample


def test_a_small_corpus_is_refused_with_the_numbers_or_shrunk(text):
    greedy = replace(text, train_rows=50_000)
    with pytest.raises(TooSmall, match=r"train side gives [\d,]+ rows .* needs 50,000 \(850,000\)") as error:
        tokenize(greedy)
    fitted = shrunk_to_fit(greedy, multiple=32)
    assert len(tokenize(fitted).rows["train"]) == error.value.rows["train"] // 32 * 32
    with pytest.raises(TooSmall):
        shrunk_to_fit(replace(text, corpus=from_documents("one line", ["Hello."])), multiple=4)
