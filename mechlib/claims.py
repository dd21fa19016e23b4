"""Claims: each states its rule before anything is measured, and gets its verdict from that rule."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from html import escape
from typing import Any, Literal

Verdict = Literal["reproduced", "differs", "untested", "new"]

VERDICT_COLOURS = {"reproduced": "#1b7f4b", "differs": "#b8420e", "untested": "#6b7280", "new": "#2456b3"}


@dataclass
class Claim:
    """`source` is what the source found, or None for a question that it left open."""

    id: str
    statement: str
    rule: str
    source: str | None
    value: float | None = None
    interval: tuple[float, float] | None = None
    n: int | None = None
    control: float | None = None
    verdict: Verdict = "untested"
    reason: str | None = None  # why it is untested
    finding: str | None = None  # the result in a sentence, built from the measurements
    checks: dict[str, bool] = field(default_factory=dict)

    def _repr_html_(self) -> str:
        if self.verdict == "untested" and self.reason is None:
            source = escape(self.source or "leaves this open")
            lines = [f"<b>Rule.</b> {escape(self.rule)}", f"<b>Source.</b> {source}"]
            head = f'<b id="{escape(self.id)}">Claim {escape(self.id)}.</b> {escape(self.statement)}'
            return _card(head, lines, "#c7cbd1")
        lines = [escape(text) for text in (self.reason, self.finding) if text]
        if self.verdict != "untested":
            lines += [f"{'✓' if holds else '✗'} {escape(check)}" for check, holds in self.checks.items()]
        return _card(f"<b>{escape(self.id)}</b> {badge(self.verdict)}", lines, VERDICT_COLOURS[self.verdict])

    def __repr__(self) -> str:
        return f"{self.id}: {self.reason or self.finding or self.statement}"


class Claims:
    """A notebook's claims. With `suspended` (the reason), measurements are kept but no verdict is given."""

    def __init__(self, suspended: str | None = None) -> None:
        self.suspended = suspended
        self.all: dict[str, Claim] = {}

    def state(self, id: str, statement: str, rule: str, source: str | None) -> Claim:
        self.all[id] = Claim(id, statement, rule, source)
        return self.all[id]

    def judge(
        self,
        id: str,
        checks: Mapping[str, Any],
        *,
        value: float | None,
        finding: str,
        interval: Sequence[float] | None = None,
        n: int | None = None,
        control: float | None = None,
        unless: str | None = None,
    ) -> Claim:
        """Give the verdict: `differs` if any of the rule's named `checks` fails, else `reproduced`.

        A question that the source left open gets `new` in place of `reproduced`; its checks are what its
        answer must survive. With `unless` (a reason), the claim stays `untested`, with what was measured.
        """
        if not checks:
            raise ValueError(f"{id} needs a check that can fail")
        for check, holds in checks.items():
            if holds and holds != 1:  # a number, NaN or a list would pass whatever it held
                raise ValueError(f"the check {check!r} of {id} must be true or false, not {holds!r}")
        stated = self._stated(id)
        claim = self.all[id] = Claim(id, stated.statement, stated.rule, stated.source, finding=finding)
        claim.value, claim.control, claim.n = _number(value), _number(control), None if n is None else int(n)
        low, high = (None, None) if interval is None else map(_number, interval)
        claim.interval = None if low is None or high is None else (low, high)
        claim.checks = {check: bool(holds) for check, holds in checks.items()}
        claim.reason = self.suspended or unless
        if not claim.reason:
            passed: Verdict = "reproduced" if claim.source else "new"
            claim.verdict = passed if all(claim.checks.values()) else "differs"
        return claim

    def untested(self, id: str, reason: str) -> Claim:
        stated = self._stated(id)
        self.all[id] = Claim(id, stated.statement, stated.rule, stated.source, reason=reason)
        return self.all[id]

    def rows(self) -> list[dict[str, Any]]:
        """The claims as the claims file holds them, in the order of their numbers."""
        if open_claims := [id for id, c in self.all.items() if c.verdict == "untested" and not c.reason]:
            raise ValueError(f"stated but never judged: {', '.join(open_claims)}")
        return [asdict(self.all[id]) for id in sorted(self.all, key=lambda id: (len(id), id))]

    def _stated(self, id: str) -> Claim:
        if id not in self.all:
            raise ValueError(f"state the rule for {id} before judging it")
        return self.all[id]


def tally(rows: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    """How many rows of a claims file have each verdict."""
    order = ("reproduced", "differs", "new", "untested")
    return {verdict: sum(row["verdict"] == verdict for row in rows) for verdict in order}


def badge(verdict: str) -> str:
    style = f"background:{VERDICT_COLOURS[verdict]};color:white;border-radius:4px;padding:1px 7px"
    return f'<span style="{style}">{verdict}</span>'


def table_html(rows: Sequence[Mapping[str, Any]]) -> str:
    """Rows of a claims file as a table."""
    lines = [["<b>id</b>", "<b>claim</b>", "<b>the source</b>", "<b>here</b>", "<b>verdict</b>"]]
    for row in rows:
        texts = (
            row["id"].replace("-", "‑"),
            row["statement"],
            row["source"] or "open",
            row["reason"] or row["finding"],
        )
        lines.append([*map(escape, texts), badge(row["verdict"])])
    cell = '<td style="text-align:left;vertical-align:top">{}</td>'.format
    return f"<table>{''.join('<tr>' + ''.join(map(cell, line)) + '</tr>' for line in lines)}</table>"


def _card(head: str, lines: list[str], colour: str) -> str:
    return f'<div style="border-left:4px solid {colour};padding:6px 12px">{"<br>".join([head, *lines])}</div>'


def _number(value: Any) -> float | None:
    """Six significant digits; JSON has no NaN."""
    return None if value is None or not math.isfinite(float(value)) else float(f"{float(value):.6g}")
