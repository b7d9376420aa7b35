"""Runs a comparison's trials in parallel: on this machine's cores, or on the backend of `joblib.parallel_config`."""

import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from contextlib import contextmanager
from functools import lru_cache, partial
from importlib import import_module
from itertools import islice
from typing import Any

import cloudpickle
from joblib import Parallel, cpu_count, delayed, effective_n_jobs
from joblib.externals.loky import ProcessPoolExecutor
from joblib.parallel import LokyBackend, get_active_backend
from threadpoolctl import threadpool_limits
lazy import torch

from shufflefl_mq.errors import UserError
from shufflefl_mq.logs import get_logger
from shufflefl_mq.memory import tune_memory

_log = get_logger(__name__)

_IDLE_TIMEOUT_SECONDS = 300  # Ends a worker whose caller was killed.

type Job = partial[Any]
"""Consecutive jobs may share their `func`, with its data, and differ in `args`. It is then pickled once."""
type Scheduler = Callable[[Iterator[Job]], Iterator[Any]]
"""Yields each job's result, or the job itself for the caller to run."""


@contextmanager
def start_workers(max_job_count: int, device: str, module_name: str) -> Iterator[Scheduler]:
    """Yield a scheduler. With one worker, or after a failure, it stops, and the caller must run the remaining jobs.

    Local workers import `module_name` at once, while the caller loads its task.
    """
    backend, configured_count = get_active_backend()
    # Processes that share one GPU would exhaust its memory.
    count = min(effective_n_jobs(configured_count or (-1 if device == "cpu" else 1)), max_job_count)
    if count < 2:
        yield lambda jobs: iter(())
    elif not isinstance(backend, LokyBackend):
        yield lambda jobs: _stop_on_failure(_run_on_backend(jobs, count))
    else:
        pool = _LocalPool(count, backend.inner_max_num_threads or max(cpu_count() // count, 1), module_name)
        try:
            yield lambda jobs: _stop_on_failure(pool.run_jobs(jobs))
        finally:
            pool.close()


def _stop_on_failure(results: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from results
    except Exception as error:  # noqa: BLE001 - pickling and backends raise any type
        # The caller raises an error in the task or the settings again, when it runs the job.
        log = _log.debug if isinstance(error, UserError) else _log.warning
        log("trials cannot run on workers; running them in this process", error=f"{type(error).__name__}: {error}")


def _run_on_backend(jobs: Iterator[Job], worker_count: int) -> Iterator[Any]:
    # As bytes, so that a failure to unpickle is an ordinary exception of the job on every backend.
    pickle_function = lru_cache(maxsize=1)(cloudpickle.dumps)
    calls = (delayed(_run_pickled_job)(pickle_function(job.func), job.args) for job in jobs)
    yield from Parallel(worker_count, return_as="generator_unordered", batch_size=1, pre_dispatch="n_jobs")(calls)


def _run_pickled_job(function: bytes, arguments: tuple[Any, ...]) -> Any:
    return pickle.loads(function)(*arguments)


class _LocalPool:
    """The caller and `process_count - 1` workers. Under `joblib.Parallel` the caller would import torch and idle."""

    def __init__(self, process_count: int, thread_count: int, module_name: str) -> None:
        self._queue_length, self._thread_count = 2 * process_count, thread_count
        self._workers = ProcessPoolExecutor(
            process_count - 1, timeout=_IDLE_TIMEOUT_SECONDS, initializer=_initialise_worker, initargs=(module_name,)
        )
        started = self._workers.submit(int)
        # A thread takes a job only for a free worker. Until then the caller can cancel it, and run it itself.
        self._threads = ThreadPoolExecutor(process_count - 1, initializer=wait, initargs=([started],))

    def run_jobs(self, jobs: Iterator[Job]) -> Iterator[Any]:
        pickle_function = lru_cache(maxsize=1)(cloudpickle.dumps)
        queued, running = deque[tuple[Job, Future[Any]]](), set[Future[Any]]()
        while True:
            for job in islice(jobs, self._queue_length - len(queued)):
                queued.append((job, self._threads.submit(self._run_on_worker, pickle_function(job.func), job.args)))
            if not queued:
                break
            job, future = queued.popleft()
            if future.cancel():
                with _limit_threads(self._thread_count):
                    yield job
            else:
                running.add(future)
            completed, running = wait(running, timeout=0)
            yield from map(Future.result, completed)
        yield from map(Future.result, as_completed(running))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._workers.shutdown(kill_workers=True)

    def _run_on_worker(self, function: bytes, arguments: tuple[Any, ...]) -> Any:
        return self._workers.submit(_run_worker_job, function, arguments, self._thread_count, sys.path).result()


_load_function = lru_cache(maxsize=1)(pickle.loads)


def _initialise_worker(module_name: str) -> None:
    with tune_memory():
        import_module(module_name)


def _run_worker_job(function: bytes, arguments: tuple[Any, ...], thread_count: int, search_path: list[str]) -> Any:
    sys.path[:] = search_path  # Loading a task extends it, after the worker has started.
    with tune_memory(), _limit_threads(thread_count):
        return _load_function(function)(*arguments)


@contextmanager
def _limit_threads(thread_count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(min(thread_count, previous_count))
    try:
        with threadpool_limits(torch.get_num_threads(), "blas"):
            yield
    finally:
        torch.set_num_threads(previous_count)
