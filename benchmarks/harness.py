"""What a study's benchmark file imports.

`benchmarks/<study>.py` registers benchmarks whose ids start with `<study>-`:

    from harness import benchmark, budget, side_by_side, timed

    @benchmark("s5-step", target=3, peers=["some-package==1.2"])
    def step():
        import some_package                # inside the function: it is installed just before the call
        ...                                # build both sides, and assert that their results agree
        return side_by_side(ours, peer)    # or any (our seconds, the peer's seconds)

    @budget("s5-classify", seconds=5, gigabytes=2)
    def classify():
        return timed(work)                 # seconds; the memory is the whole process's peak

"Costs at most 1.15 times the plain way" is `target=1 / 1.15`, with the plain way as the peer.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

Work = Callable[[], Any]


@dataclass(frozen=True)
class Benchmark:
    """A `target` for peer ÷ ours or, with no peer, limits on `seconds` and `gigabytes`."""

    measure: Work
    target: float | None = None
    peers: Sequence[str] = ()
    seconds: float | None = None
    gigabytes: float | None = None


REGISTERED: dict[str, Benchmark] = {}


def benchmark(id: str, target: float, peers: Sequence[str] = ()) -> Callable[[Work], Work]:
    """Register a function that returns (our seconds, the peer's). `peers` are pip requirements."""
    return _register(id, target=target, peers=peers)


def budget(id: str, seconds: float | None = None, gigabytes: float | None = None) -> Callable[[Work], Work]:
    """Register a function that returns the seconds that its work took."""
    return _register(id, seconds=seconds, gigabytes=gigabytes)


def _register(id: str, **settings: Any) -> Callable[[Work], Work]:
    def register(measure: Work) -> Work:
        if id in REGISTERED:
            raise ValueError(f"two benchmarks are called {id}")
        REGISTERED[id] = Benchmark(measure, **settings)
        return measure

    return register


def timed(work: Work, calls: int = 1) -> float:
    """Seconds a call."""
    started = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - started) / calls


def side_by_side(*sides: Work, rounds: int = 7, calls: int = 1, warm_up: int = 1) -> tuple[float, ...]:
    """Each side's median seconds a call. They take turns, so a change in the machine's load falls on all."""
    for work in sides * warm_up:
        work()
    times: list[list[float]] = [[] for _ in sides]
    turns = list(zip(sides, times, strict=True))
    for _ in range(rounds):
        for work, seconds in turns:
            seconds.append(timed(work, calls))
        turns.reverse()
    return tuple(map(statistics.median, times))
