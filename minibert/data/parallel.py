"""Maps a function over a long stream on all cores, in order, with a bounded number of items pending."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import islice
from typing import Any

SERIAL_ITEM_COUNT = 8  # a short stream is done before workers would have started
MAX_WORKERS = 8  # one reader cannot feed more
_worker_function: Callable[[Any], Any]  # set in each worker


def map_in_order[A, B](function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """Yield `function(item)` for each item, in order."""
    remaining_items = iter(items)
    # Workers are forked: they inherit `function` with its warm caches, and a user's script is not imported again.
    worker_count = min(len(os.sched_getaffinity(0)), MAX_WORKERS) if sys.platform == "linux" else 1
    yield from map(function, islice(remaining_items, SERIAL_ITEM_COUNT if worker_count > 1 else None))
    with ProcessPoolExecutor(
        worker_count, multiprocessing.get_context("fork" if worker_count > 1 else None), _initialize_worker, (function,)
    ) as pool:
        pending: deque[Future[B]] = deque()
        for item in remaining_items:
            pending.append(pool.submit(_call_worker_function, item))
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _initialize_worker(function: Callable[[Any], Any]) -> None:
    global _worker_function
    _worker_function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def exit_with_parent() -> None:  # a worker that outlived a killed run would keep the run's directory locked
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _call_worker_function(item: Any) -> Any:
    return _worker_function(item)
