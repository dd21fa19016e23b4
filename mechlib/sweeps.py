"""Many runs at once: on this machine's cores through joblib, or on a `dask.distributed` cluster."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import joblib
from joblib.externals.loky.process_executor import TerminatedWorkerError

from mechlib.configs import key
from mechlib.files import notify
from mechlib.progress import progress
from mechlib.runs import C, Run, Store


def sweep(
    store: Store,
    configs: Iterable[C],
    weights: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
) -> list[Run[C]]:
    """The runs of `configs`, in order, computing only those that `store` lacks.

    `workers` processes share this machine's cores (by default one a core; one on a GPU). `scheduler` is a
    dask scheduler's address, whose workers need mechlib but no shared disk. A run that raises, or keeps
    killing its worker, comes back with origin "failed" and the cause in `about["error"]`; it is not stored,
    so the next sweep tries again.
    """
    configs = list(configs)
    distinct = {key(config): config for config in configs}
    runs = {name: run for name, config in distinct.items() if (run := store.find(config, weights))}
    todo = [config for name, config in distinct.items() if name not in runs]
    if todo:
        finished = (
            _on_cluster(store, todo, weights, scheduler)
            if scheduler
            else _here(store, todo, weights, workers)
        )
        with progress("runs", total=len(todo), unit="run") as bar:
            for run in finished:
                if run.origin == "failed":
                    notify(f"{run.config} failed: {run.about['error']}")
                runs[key(run.config)] = run
                bar.update()
    return [store.note(dataclasses.replace(runs[key(config)], config=config)) for config in configs]


def _here(store: Store, todo: list[C], weights: bool, workers: int | None) -> Iterator[Run[C]]:
    workers = min(
        len(todo), workers or (joblib.cpu_count(only_physical_cores=True) if store.device == "cpu" else 1)
    )
    place = {name: getattr(store, name) for name in ("retrain", "device", "cache", "shipped")}
    attempt = partial(_attempt, weights=weights, show_progress=workers == 1, **place)
    return map(attempt, todo) if workers == 1 else _in_workers(attempt, todo, workers)


def _in_workers(attempt: Callable[[C], Run[C]], todo: list[C], workers: int) -> Iterator[Run[C]]:
    """A killed worker takes the whole pool with it, and nothing says which run was to blame.

    So the runs that were under way go on with half the workers, until one is killed while it runs alone.
    """
    left = {key(config): config for config in todo}
    while left:
        batch = list(left.values())[: 1 if workers == 1 else None]
        # With one job, joblib would run it in this process.
        parallel = joblib.Parallel(max(workers, 2), return_as="generator_unordered", batch_size=1)
        try:
            for run in parallel(map(joblib.delayed(attempt), batch)):
                del left[key(run.config)]
                yield run
        except TerminatedWorkerError:
            under_way = [left.pop(name) for name in list(left)[:workers]]
            if workers == 1:
                cause = "its worker was killed even when it ran alone; the usual cause is a lack of memory"
                yield _failed(batch[0], TerminatedWorkerError(cause))
            else:
                notify(f"a worker was killed; the runs under way resume, {workers // 2} at a time")
                yield from _in_workers(attempt, under_way, workers // 2)


def _on_cluster(store: Store, todo: list[C], weights: bool, scheduler: str) -> Iterator[Run[C]]:
    try:
        from distributed import Client, KilledWorker, as_completed
    except ImportError as error:
        raise ImportError('scheduler needs dask: pip install ".[cluster]" in the mechlib checkout') from error

    with Client(scheduler, set_as_default=False) as client:
        tasks = {
            client.submit(_attempt, config, weights, store.retrain, store.device, pure=False): config
            for config in todo
        }
        for task in as_completed(tasks, loop=client.loop):
            config = tasks.pop(task)
            try:
                run = dataclasses.replace(task.result(), config=config)
            except KilledWorker as error:
                run = _failed(config, error)
            if run.origin != "failed":
                run = dataclasses.replace(run, origin="computed")
                store.add(run)
            yield run


def _attempt(
    config: C,
    weights: bool,
    retrain: bool,
    device: str,
    cache: Path | None = None,
    shipped: Path | None = None,
    show_progress: bool = False,
) -> Run[C]:
    try:
        return Store(retrain, device, cache, shipped).get(config, weights, show_progress)
    except Exception as error:
        return _failed(config, error)


def _failed(config: C, error: Exception) -> Run[C]:
    return Run(config, "failed", {"error": f"{type(error).__name__}: {error}"}, metrics={})
