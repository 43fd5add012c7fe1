"""Runs generator-based tasks concurrently.

No thread or lock outlives a call, so a fork cannot copy inconsistent state. asyncio does not fit,
because the caller may already run an event loop, as Jupyter does.
"""

import os
import select
import threading
import time
from collections.abc import Generator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from slideaug._errors import Error

# KeyboardInterrupt reaches only the main thread. Another thread's calls end once its event is set.
cancellation_event: ContextVar[threading.Event | None] = ContextVar("cancellation", default=None)
CANCELLATION_POLL_SECONDS = 0.05


class Wait(NamedTuple):
    """Suspends a task until `deadline`, or until `file_descriptor` has one of the poll `events`."""

    deadline: float  # On the time.monotonic() clock.
    file_descriptor: int | None = None
    events: int = 0


# Lets the other tasks run, and resumes without waiting.
RESCHEDULE = Wait(deadline=0)

Task = Generator[Wait, None, None]


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def raise_if_cancelled(events: Sequence[threading.Event]) -> None:
    for event in events:
        if event.is_set():
            raise Error("the call was cancelled by the client", "CANCELLED")


def run_tasks(tasks: Sequence[Task]) -> None:
    """Runs all `tasks` to completion, on at most one thread per core, including the calling one.

    The first exception closes the unfinished tasks, and propagates once their threads have ended.
    """
    events = [event] if (event := cancellation_event.get()) else []
    thread_count = min(len(tasks), count_usable_cores()) if len(tasks) > 1 else 1
    if thread_count == 1:
        return run_event_loop(tasks, events)
    errors: list[BaseException] = []
    events.append(failed := threading.Event())

    def run_group(group: Sequence[Task]) -> None:
        try:
            run_event_loop(group, events)
        except BaseException as error:
            errors.append(error)
            failed.set()

    threads, own_tasks = [], list(tasks[::thread_count])
    try:
        for group in (tasks[index::thread_count] for index in range(1, thread_count)):
            threads.append(
                thread := threading.Thread(None, run_group, "slideaug", [group], daemon=True)
            )
            try:
                thread.start()
            except RuntimeError:  # The process is at its thread limit, or is exiting.
                own_tasks += group
        run_event_loop(own_tasks, events)
        join_threads(threads)
    except BaseException as error:
        # The failure of another thread is the cause of a cancellation, but not of Ctrl-C.
        errors.insert(len(errors) if isinstance(error, Exception) else 0, error)
        failed.set()
        join_threads(threads)
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()  # A reference cycle would keep the call's arrays alive.


def join_threads(threads: Sequence[threading.Thread]) -> None:
    for thread in threads:
        if thread.is_alive():
            thread.join()


def run_event_loop(tasks: Sequence[Task], cancellation_events: Sequence[threading.Event]) -> None:
    """Runs `tasks` on the calling thread. An exception closes them and propagates."""
    waits = dict.fromkeys(tasks, RESCHEDULE)
    try:
        while waits:
            raise_if_cancelled(cancellation_events)
            for task in wait_for_ready_tasks(waits, is_cancellable=bool(cancellation_events)):
                if (wait := next(task, None)) is None:
                    del waits[task]
                else:
                    waits[task] = wait
    finally:
        for task in waits:
            task.close()


def wait_for_ready_tasks(waits: dict[Task, Wait], is_cancellable: bool) -> list[Task]:
    """Blocks, with the GIL released, until a task can resume."""
    if all(wait is RESCHEDULE for wait in waits.values()):
        return list(waits)
    poller = select.poll()
    for wait in waits.values():
        if wait.file_descriptor is not None:
            poller.register(wait.file_descriptor, wait.events)
    timeout = min(wait.deadline for wait in waits.values()) - time.monotonic()
    if is_cancellable:
        timeout = min(timeout, CANCELLATION_POLL_SECONDS)
    ready_descriptors = dict(poller.poll(1000 * max(0, timeout)))
    now = time.monotonic()
    return [
        task
        for task, wait in waits.items()
        if wait.file_descriptor in ready_descriptors or wait.deadline <= now
    ]
