from concurrent.futures import ThreadPoolExecutor

import pytest
from tiny import Fatal, Square, computed, dask_worker, start, wait_until

from mechlib.runs import Store
from mechlib.sweeps import sweep


@pytest.mark.parametrize("workers", [1, 2])
def test_runs_come_in_order_and_a_failure_is_a_row(tmp_path, capsys, workers):
    log, store = tmp_path / "log", Store(cache=tmp_path / "cache")
    configs = [Square(x, str(log)) for x in (3, -1, 2, 3, 5)]
    Store(cache=store.cache).get(configs[-1], weights=True)
    runs = sweep(store, iter(configs), weights=True, workers=workers)
    assert [run.metrics.get("y") for run in runs] == [9, None, 4, 9, 25]
    assert [run.origin for run in runs] == ["computed", "failed", "computed", "computed", "cached"]
    assert runs[1].about["error"] == "ArithmeticError: no negatives" and runs[2].weights["w"][0] == 1
    assert "square of -1 failed" in capsys.readouterr().err
    assert sorted(x for x, _ in computed(log)) == [-1, 2, 3, 5] and len(store.used) == 4
    sweep(store, configs, workers=workers)
    assert [x for x, _ in computed(log)[4:]] == [-1]


def test_a_killed_worker_ends_no_sweep_and_a_run_that_keeps_killing_it_is_a_row(tmp_path, capsys):
    store = Store(cache=tmp_path / "cache")
    configs = [Fatal(x, str(tmp_path / "log"), deaths=n) for x, n in enumerate([1, 0, 0, 0, 99])]
    runs = sweep(store, configs, workers=2)
    assert [run.metrics.get("y") for run in runs] == [0, 1, 4, 9, None]
    assert runs[4].origin == "failed" and "killed even when it ran alone" in runs[4].about["error"]
    assert store.missing(configs) == configs[4:] and "a worker was killed" in capsys.readouterr().err


def test_under_retrain_a_repeated_sweep_computes_nothing(tmp_path):
    configs = [Square(x, str(tmp_path / "log")) for x in (1, 2)]
    sweep(Store(cache=tmp_path), configs, workers=1)
    store = Store(retrain=True, cache=tmp_path)
    for _ in range(2):
        sweep(store, configs, workers=1)
    assert len(computed(tmp_path / "log")) == 4 and sweep(store, []) == []


def test_a_cluster_that_loses_a_worker_loses_no_run(tmp_path):
    distributed = pytest.importorskip("distributed")
    log, gate, store = tmp_path / "log", tmp_path / "gate", Store(cache=tmp_path / "client")
    configs = [Square(x, str(log), str(gate)) for x in (1, 2, 3, 4, 5, -1)]
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with distributed.LocalCluster(n_workers=0, **loopback) as cluster, ThreadPoolExecutor() as thread:
        address = cluster.scheduler_address
        workers = [start(dask_worker, address, tmp_path / name) for name in "ab"]
        try:
            wait_until(lambda: len(cluster.scheduler.workers) == 2)
            swept = thread.submit(sweep, store, configs, weights=True, scheduler=address)
            wait_until(lambda: len(computed(log)) == 2)  # each worker is inside a run
            workers[0].kill()
            workers[0].join()
            gate.touch()
            runs = swept.result(timeout=180)
        finally:
            for worker in workers:
                worker.kill()
    assert [run.metrics.get("y") for run in runs] == [1, 4, 9, 16, 25, None] and len(store.used) == 6
    assert sorted(x for x, pid in computed(log) if pid == workers[1].pid) == [-1, 1, 2, 3, 4, 5]
    assert Store(cache=store.cache).missing(configs, weights=True) == configs[-1:]
    assert [len(list(tmp_path.glob(f"{name}/runs/square/*.json"))) for name in "ab"] == [0, 5]
