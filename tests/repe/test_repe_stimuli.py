"""The stimuli reader, on files as people save them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mechlib.repe import read_stimuli
from mechlib.repe.stimuli import Stimuli
from mechlib.repe.vectors import flattened

ROWS = [(f"Café {i} is open", i % 2) for i in range(12)]
CLEAN = "statement,label\n" + "".join(f"{text},{label}\n" for text, label in ROWS)


def read(tmp_path, content, name="s.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_stimuli(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace("é ", "e\u0301\xa0"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "My statements\n\n" + CLEAN.replace("\n", "\n,\n\n").replace("statement,label", "Statement,LABEL"),
        CLEAN.replace(",1\n", ",TRUE\n").replace(",0\n", ",false\n"),
        "id,label,statement\n" + "".join(f'7,{label}.0,"{text}"\n' for text, label in ROWS),
        "".join(
            json.dumps({"Statement": text, "label": bool(label), "x": 1}) + "\n\n" for text, label in ROWS
        ),
    ],
)
def test_every_spelling_of_a_file_gives_the_same_stimuli(tmp_path, content):
    stimuli = read(tmp_path, content)
    assert stimuli.rows == 12
    assert stimuli.positive == tuple(text for text, label in ROWS if label)
    assert stimuli.negative == tuple(text for text, label in ROWS if not label)


def test_pairs_keep_their_partners_commas_and_line_breaks(tmp_path):
    content = "negative,positive\n" + "".join(f'NA {i},"yes, ""{i}""\nreally"\n' for i in range(5))
    assert read(tmp_path, content).pairs() == [(f'yes, "{i}"\nreally', f"NA {i}") for i in range(5)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        ("statement,label\n", "no rows"),
        ("text,truth\na,1\n", "no header with `statement`"),
        ("statement,label,label\n", "ambiguous"),
        (CLEAN.replace(",0\n", ",1\n"), "only one class"),
        ("statement,label\na,1\nb,0\n", "too few rows"),
        (CLEAN + "Maybe,2\n", "row 14 has the label '2'"),
        (CLEAN + ",1\n", "row 14 has no text"),
        (CLEAN + "One, two,1\n", "row 14 has more cells"),
        (CLEAN + '"Open,1\nb,0\n', "row 14 is not valid CSV"),
        ("positive,negative\na,a\n", "row 2 has the same text"),
        ('{"statement": "a", "label": 1}\n[1]\n', "row 2 is not a JSON object"),
        ('{"text": "a"}\n', "row 1 has neither"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
    ],
)
def test_bad_files_name_the_row_or_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"s.csv.*{message}"):
        read(tmp_path, content)


def test_a_text_beyond_the_context_names_its_row(tmp_path, model, tokenizer):
    with pytest.raises(ValueError, match=r"row 14: the text has \d+ tokens; the context length is 256"):
        read(tmp_path, CLEAN + "day " * 300 + ",1\n").check(model, tokenizer)


def test_repeats_and_contradictions_are_counted_and_reported(tmp_path, capsys):
    stimuli = read(tmp_path, CLEAN + "café 1 is open,1\nCafé 0 is open,1\n")
    assert (stimuli.rows, len(stimuli.positive), len(stimuli.negative)) == (14, 6, 5)
    said = capsys.readouterr().err
    assert "1 found under both labels, the first in row 2" in said and "4 of 14 rows are left out" in said


@settings(max_examples=30)
@given(st.sets(st.tuples(st.integers(0, 15), st.integers(0, 15)), max_size=12), st.integers(0, 99))
def test_no_text_is_on_two_sides_of_a_split(linked, seed):
    pairs = [(f"p{a}", f"n{b}") for a, b in [*sorted(linked), *((i, i) for i in range(20, 25))]]
    positive, negative = zip(*pairs, strict=True)
    stimuli = Stimuli("s", len(pairs), positive, negative, True, dict.fromkeys(flattened(pairs), 1))
    splits = stimuli.splits(seed)
    used = [set(flattened(part)) for part in splits.values()]
    assert all(used) and sum(map(len, used)) == len(set.union(*used))
    assert sorted(pair for part in splits.values() for pair in part) == sorted(pairs)
