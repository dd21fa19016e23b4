"""The report's rules can fail, and it takes a user's model and stimuli."""

import pytest
from notebooks import NotebookFailed, execute

STEM = "04_representation_engineering"
SMALL = {"pairs": 12, "prompts": 8, "tokens": 3, "strengths": "0.2,0.8", "contrast_strengths": 0.5}


def test_every_rule_gives_differs_on_a_random_model(folders, tmp_path, monkeypatch):
    monkeypatch.setenv("MECHLIB_DATA", folders["data"])
    everything = {"preset": "laptop", "model": folders["model"], "full": True, "lorra_steps": 1, "parts": 1}
    found = execute(STEM, tmp_path, SMALL | everything)
    assert {c["id"]: c["verdict"] for c in found["claims"]} == {f"RE-{i}": "differs" for i in range(1, 11)}


def test_own_stimuli_are_read_and_only_the_core_study_is_computed(folders, tmp_path):
    rows = [f"Item {i} is {('bad', 'good')[i % 2]},{i % 2}\n" for i in range(60)]
    (tmp_path / "own.csv").write_text("statement,label\n" + "".join(rows) + rows[0])
    own = {"preset": "laptop", "model": folders["model"], "stimuli": str(tmp_path / "own.csv"), "seed": 1}
    found = execute(STEM, tmp_path, SMALL | own | {"judge": folders["judge"]})
    assert found["inputs"] == {"stimuli": 61}
    claims = {claim["id"]: claim for claim in found["claims"]}
    assert claims["RE-1"]["control"] == 1.0  # a bag of words sees the giveaway
    untested = {id for id, claim in claims.items() if claim["verdict"] == "untested"}
    assert untested == {"RE-6", "RE-7", "RE-8", "RE-9", "RE-10"}


def test_a_bad_file_stops_the_report_before_a_model_is_loaded(tmp_path):
    (tmp_path / "own.csv").write_text("statement,label\na,1\nb,1\n")
    with pytest.raises(NotebookFailed, match="only one class"):
        execute(STEM, tmp_path, {"stimuli": str(tmp_path / "own.csv"), "model": str(tmp_path / "absent")})
