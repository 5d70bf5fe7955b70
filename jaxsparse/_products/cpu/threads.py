"""Threads for the kernels, which release the GIL.

Numba's `parallel` is not used: XLA may run two kernels at once, which aborts its default
threading layer, and OpenMP's idle threads spin on the cores that XLA needs next.
"""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba

_WORK_FOR_A_THREAD = 400_000  # in processor cycles; less does not pay for waking one


def threads_for(cycles: float) -> int:
    """How many threads to put on a job. `NUMBA_NUM_THREADS` caps it."""
    most: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
    return max(1, min(most, int(cycles / _WORK_FOR_A_THREAD)))


def spans(size: int, parts: int, unit: int = 1) -> list[tuple[int, int]]:
    """At most `parts` even ranges that cover `size`, and start at multiples of `unit`."""
    units = -(-size // unit)
    edges = [min(size, units * part // parts * unit) for part in range(parts + 1)]
    return [(start, stop) for start, stop in itertools.pairwise(edges) if start < stop]


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads, so each has a pool of its own."""
    return ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS, "jaxsparse")  # type: ignore[attr-defined]


def run(kernel: Callable[..., Any], jobs: Sequence[tuple[Any, ...]]) -> list[Any]:
    """`kernel(*job)` for each job, side by side."""
    futures = [_pool(os.getpid()).submit(kernel, *job) for job in jobs[1:]]
    results = [kernel(*job) for job in jobs[:1]]
    # A job that no thread has taken yet, because the cores are busy, is quicker done here.
    for job, future in zip(jobs[1:], futures):
        results.append(kernel(*job) if future.cancel() else future.result())
    return results
