"""Parameter sets, training steps and the measurements that the speed benchmarks share."""

import concurrent.futures
import multiprocessing
import pathlib
import re
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxsparse

Shapes = list[tuple[int, ...]]
Timed = Callable[[], Any]


def transformer(width: int, depth: int) -> Shapes:
    """The six weight matrices of each block."""
    return ([(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]) * depth


MODELS: dict[str, tuple[Shapes, Any]] = {
    "28M": (transformer(768, 4), jnp.float32),
    "10K": (transformer(32, 1), jnp.float32),
    "250M": (transformer(1024, 20), jnp.float32),
    "odd": ([(1001, 3003), (3003, 777), (777, 5005), (5005, 2999), (2999, 11)], jnp.float32),
    "conv": ([(3, 3, c, c) for c in (64, 128, 256, 512) for _ in range(8)], jnp.float32),
    "bf16": (transformer(768, 4), jnp.bfloat16),
}


def make_params(shapes: Shapes, dtype: Any = jnp.float32, seed: int = 0) -> dict[str, Any]:
    """Seeded normal kernels."""
    rng = np.random.default_rng(seed)
    return {
        f"{'conv' if len(shape) == 4 else 'dense'}{i}": {
            "kernel": jnp.asarray(0.02 * rng.standard_normal(shape, np.float32), dtype)
        }
        for i, shape in enumerate(shapes)
    }


def step_function(tx: Any, entrance: str) -> Any:
    """A donated, jitted step. `entrance` is "dense", "apply_updates" or "enforce"."""
    tx = jaxsparse.enforce(tx) if entrance == "enforce" else tx

    def step(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        if entrance == "apply_updates":
            return jaxsparse.apply_updates(params, updates, state)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1))


def looping(step: Callable[..., Any], carry: tuple[Any, ...], *fixed: Any) -> Timed:
    """Each call runs `step` on what the last call returned."""

    def call() -> Any:
        nonlocal carry
        carry = step(*carry, *fixed)
        return carry

    return call


def training(tx: Any, entrance: str, params: Any, grads: Any) -> Timed:
    """One more optimizer step on each call, on a copy of `params`."""
    params = jax.tree.map(jnp.copy, params)
    return looping(step_function(tx, entrance), (params, tx.init(params)), grads)


def seconds(call: Timed) -> float:
    """The time of one call."""
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def seconds_and_peak(call: Timed) -> tuple[float, int]:
    """The time of one call, and by how many bytes it raises the resident memory. Linux only."""

    def memory(field: str) -> int:
        status = pathlib.Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])

    pathlib.Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory("VmRSS")
    return seconds(call), memory("VmHWM") - before


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, with nothing compiled yet and no freed memory to reuse."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def show(label: str, *cells: str) -> None:
    """One line of a table."""
    print(f"{label:36}", *(f"{cell:>20}" for cell in cells), flush=True)


def ratio(call: Timed, unit: Timed, budget: float = 2.0) -> float:
    """The median of time(call) / time(unit), measured in alternation so that drift cancels."""
    warm = [seconds(call) + seconds(unit) for _ in range(3)][-1]
    rounds = int(np.clip(budget / warm, 3, 300))
    return float(np.median([seconds(call) / seconds(unit) for _ in range(rounds)]))
