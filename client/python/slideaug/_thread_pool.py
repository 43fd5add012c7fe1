"""Threads whose calls to the server can be cancelled.

The interpreter waits at exit for the threads of a ThreadPoolExecutor, so a call that is retrying
would delay Ctrl-C until its timeout.
"""

import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from slideaug._event_loop import cancellation_event

JOIN_TIMEOUT_SECONDS = 0.5

# None stops one thread.
JobQueue = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]


def run_jobs(jobs: JobQueue, cancelled: threading.Event) -> None:
    cancellation_event.set(cancelled)
    while job := jobs.get():
        try:
            job[0].set_result(job[1]())
        except BaseException as error:
            job[0].set_exception(error)
        del job  # Releases the bag while the thread is idle.


def stop_threads(
    threads: list[threading.Thread], jobs: JobQueue, cancelled: threading.Event
) -> None:
    cancelled.set()
    for _ in threads:
        jobs.put(None)
    # A daemon thread that is still inside PyTorch at exit would abort the process.
    deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(0, deadline - time.monotonic()))


class ThreadPool:
    """`close`, garbage collection and the interpreter's exit each cancel the calls in progress."""

    def __init__(self, thread_count: int) -> None:
        self._jobs: JobQueue = SimpleQueue()
        cancelled = threading.Event()
        arguments = (self._jobs, cancelled)
        threads = [
            threading.Thread(target=run_jobs, args=arguments, name="slideaug", daemon=True)
            for _ in range(thread_count)
        ]
        self._finalizer = weakref.finalize(self, stop_threads, threads, *arguments)
        for thread in threads:
            thread.start()

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((future, function))
        return future

    def close(self) -> None:
        self._finalizer()
