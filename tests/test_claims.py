import json

import numpy as np
import pytest
import torch
from checkout import MARKUP
from hypothesis import given
from hypothesis import strategies as st
from tiny import Square

from mechlib import report as reporting
from mechlib.claims import Claims, table_html, tally
from mechlib.parameters import Common
from mechlib.report import Report, runs_html, say


def judged(checks, source="yes", suspended=None, **options):
    claims = Claims(suspended)
    claims.state("A-1", "statement", "rule", source)
    return claims.judge("A-1", checks, **{"value": 1, "finding": "found"} | options)


@given(st.lists(st.booleans(), min_size=1), st.sampled_from(["yes", None]))
def test_one_failed_check_is_enough_to_differ(holds, source):
    checks = {str(i): np.bool_(value) for i, value in enumerate(holds)}
    assert judged(checks, source).verdict == (
        "differs" if False in holds else "reproduced" if source else "new"
    )
    for withheld in (judged(checks, source, suspended="why"), judged(checks, source, unless="why")):
        assert (withheld.verdict, withheld.reason, withheld.value) == ("untested", "why", 1)


@pytest.mark.parametrize("check", [float("nan"), 0.3, torch.tensor(0.3), "False", [False]])
def test_a_check_that_is_not_a_comparison_is_refused(check):
    with pytest.raises(ValueError, match="'flips' of A-1 must be true or false"):
        judged({"flips": check})


def test_a_claim_needs_a_rule_first_a_check_and_a_verdict():
    claims = Claims()
    with pytest.raises(ValueError, match="state the rule for A-1"):
        claims.untested("A-1", "why")
    with pytest.raises(ValueError, match="a check that can fail"):
        judged({})
    claims.state("A-1", "statement", "rule", None)
    with pytest.raises(ValueError, match="never judged: A-1"):
        claims.rows()


def test_judging_again_keeps_nothing_of_the_earlier_verdict():
    claims = Claims()
    claims.state("A-1", "statement", "rule", "yes")
    claims.judge("A-1", {"x": True}, value=1, finding="one", n=5, unless="why")
    again = claims.judge("A-1", {"y": False}, value=2, finding="two")
    assert (again.verdict, again.reason, again.n, again.checks) == ("differs", None, None, {"y": False})
    assert claims.untested("A-1", "why").value is None


@pytest.mark.parametrize(("preset", "verdict"), [("laptop", "reproduced"), ("smoke", "untested")])
def test_the_claims_file(tmp_path, preset, verdict):
    p = Common(preset, 0, "cpu", tmp_path / "new folder", False, False)
    report = Report("stem", p)
    report.store.get(Square(2))
    for id in ("A-10", "A-2"):
        report.claims.state(id, "χ is rare", "rule", "1%")
        numbers = {"value": torch.tensor(0.1), "interval": (np.nan, 1), "n": np.int64(5), "control": np.inf}
        report.claims.judge(id, {"x": torch.tensor(True)}, finding="found", **numbers)
    assert "square of 2" in report.finish({"order": np.int64(6), "irrep_dims": np.array([1, 1, 2])}).data
    path = p.out_dir / "claims" / "stem.json"
    content = json.loads(path.read_bytes(), parse_constant=pytest.fail)
    assert (content["preset"], content["inputs"]) == (preset, {"order": 6, "irrep_dims": [1, 1, 2]})
    assert [row["id"] for row in content["claims"]] == ["A-2", "A-10"] and tally(content["claims"])[
        verdict
    ] == 2
    expected = {
        "statement": "χ is rare",
        "source": "1%",
        "value": 0.1,
        "interval": None,
        "n": 5,
        "control": None,
    }
    assert content["claims"][0].items() >= expected.items()
    Report("stem", p)
    assert not path.exists()


def test_markup_stays_text(monkeypatch):
    claims, shown = Claims(), []
    monkeypatch.setattr(reporting, "display", lambda bundle, raw: shown.append(bundle["text/html"]))
    say(MARKUP)
    shown.append(claims.state("A-1", MARKUP, MARKUP, MARKUP)._repr_html_())
    shown.append(claims.judge("A-1", {MARKUP: True}, value=1, finding=MARKUP, unless=MARKUP)._repr_html_())
    shown += [table_html(claims.rows()), runs_html({"k": {"run": MARKUP, "origin": "cached", "seconds": 1}})]
    assert len(shown) == 5 and all("&lt;img" in html and "<img" not in html for html in shown)
