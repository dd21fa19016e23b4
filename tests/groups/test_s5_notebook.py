"""The notebook's rules on null models, and its report on a user's table that nothing can learn."""

import pytest
from notebooks import NotebookFailed, execute

from mechlib.groups import load_group

STEM = "01_s5_circuits"

JUDGE_REGARDLESS = """
claims.suspended = None
judge = claims.judge
claims.judge = lambda *args, unless=None, **numbers: judge(*args, **numbers)
"""


def test_every_rule_fails_on_models_that_have_learned_nothing(tmp_path):
    result = execute(STEM, tmp_path, {"preset": "smoke", "steps": 4}, after={"setup": JUDGE_REGARDLESS})
    assert {claim["id"]: claim["verdict"] for claim in result["claims"]} == {
        f"S5-{number}": "differs" for number in range(1, 15)
    }
    for claim in result["claims"]:  # not only by the check that names the circuit
        assert not all(holds for check, holds in claim["checks"].items() if "the model is" not in check)


def test_a_table_that_never_generalises_gets_a_report_that_says_so(tmp_path):
    q8, path = load_group("Q8"), tmp_path / "<b>my group.csv"
    rows = [
        ["*", *q8.labels],
        *([label, *(q8.labels[i] for i in row)] for label, row in zip(q8.labels, q8.table, strict=True)),
    ]
    path.write_text("\n".join(";".join(row) for row in rows))
    result = execute(STEM, tmp_path, {"group": str(path), "steps": 60, "width": 16, "workers": 1})
    first, *rest = result["claims"]
    assert result["inputs"] == {"order": 8, "irrep_dims": [1, 1, 1, 1, 2]}
    assert (first["verdict"], first["value"]) == ("differs", 0)
    assert {claim["verdict"] for claim in rest} == {"untested"}
    assert "No model generalised" in rest[0]["reason"]
    assert " · " not in str(result["claims"])  # no circuit is named


def test_a_misspelt_optimizer_stops_the_run(tmp_path):
    with pytest.raises(NotebookFailed, match="Did you mean 'muon'"):
        execute(STEM, tmp_path, {"optimizers": "adamw,moun"})


def test_a_setting_that_the_base_already_has_is_no_second_model(tmp_path):
    parameters = {"preset": "smoke", "steps": 2, "optimizers": "sgd", "embed_std": 0.02, "dropout": 0}
    stop = "assert list(models.arm) == ['sgd', 'sgd, half the decay']; raise KeyError('each once')"
    with pytest.raises(NotebookFailed, match="each once"):
        execute(STEM, tmp_path, parameters, after={"models": stop})
