"""Which back end a product takes, and up to which density.

The constants come from `benchmarks.products` and `benchmarks.training_step`, with `--backend`.
"""

import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsparse._core.compat import FAST_BFLOAT16_ON_CPU
from jaxsparse._products.blocks import Blocks
from jaxsparse._products.chunks import Block, most_chunks
from jaxsparse._products.cpu import backend as cpu
from jaxsparse._products.product import Backend

BACKENDS = ("auto", "cpu", "blocks", "tpu")
DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


class Case(NamedTuple):
    """What is known of a product when it is traced."""

    tokens: int  # on each device
    shape: tuple[int, int]  # of the weight, as the back end gets it
    block: Block  # likewise
    dtypes: tuple[Any, ...]
    precision: Any
    thinnest: float | None  # the lowest density that the algorithm plans, if it is known
    densest: float  # the highest density that it plans to stay at

    @property
    def size(self) -> int:
        """Entries in the weight."""
        return self.shape[0] * self.shape[1]

    @property
    def blocks(self) -> int:
        """Blocks in the weight."""
        return self.size // (self.block[0] * self.block[1])


class Choice(NamedTuple):
    """A back end, or None for the dense product, and the reason in a user's words."""

    backend: Backend | None
    reason: str


def choose(case: Case, wanted: str) -> Choice:
    """The back end that is `wanted`, at any density, or under "auto" the one that wins."""
    name = _native(case) if wanted == "auto" else wanted
    if obstacle := _obstacle(case, name):
        return Choice(None, obstacle)
    if wanted != "auto":
        return Choice(_BUILD[name](case, case.densest), f"backend={wanted!r} asks for it")
    if name == "blocks" and jax.default_backend() != "cpu":
        return Choice(None, "no gain has been measured on a GPU; time backend='blocks' to see")
    limit = _LIMITS[name](case)
    if limit < 0.005:
        return Choice(None, f"dense is faster at this size, on {case.tokens} tokens")
    reason = f"sparse is faster from {1 - limit:.0%} zeros, on {case.tokens} tokens"
    if case.thinnest is not None and case.thinnest > limit:
        return Choice(None, reason)
    # Room for weights that will never be kept would only grow the step's temporary memory.
    return Choice(_BUILD[name](case, min(limit, case.densest)), reason)


def _native(case: Case) -> str:
    platform = jax.default_backend()
    if platform == "cpu":
        return "blocks" if cpu.missing() and case.block != (1, 1) else "cpu"
    return "tpu" if platform == "tpu" else "blocks"


def _obstacle(case: Case, name: str) -> str | None:
    for dtype in case.dtypes:
        if dtype not in DTYPES:
            return f"no sparse product takes {dtype}"
    if not case.tokens * case.size:
        return "the product is empty"
    if isinstance(case.precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        return "the model names a dot algorithm"
    if name == "cpu":
        return cpu.missing() or ("it has 2**31 entries or more" if case.size >= 2**31 else None)
    if case.block == (1, 1) or any(n % side for n, side in zip(case.shape, case.block)):
        return "this back end needs a pattern of blocks"
    if name == "tpu" and any(side % 128 for side in case.block):
        return "on a TPU, the sides of a block must be multiples of 128"
    return None


def _cpu_limit(case: Case) -> float:
    """The density at which both passes take 85% of the dense time. Times are ns on two cores."""
    narrow = case.dtypes[1] != jnp.float32
    multiply_adds = 0.007 if narrow and FAST_BFLOAT16_ON_CPU else 0.014
    dense = case.size * (0.9 + multiply_adds * case.tokens)
    calls = 250_000 * max(2, os.cpu_count() or 1)  # the one part that more cores do not shorten
    transposes = 0.4 * case.tokens * sum(case.shape)
    dense_weight_and_gradient = case.size * (1.5 if narrow else 0.7)
    fixed = calls + transposes + dense_weight_and_gradient
    for_each_kept = 8 + 0.029 * (case.tokens + -case.tokens % 64)
    return (0.85 * dense - fixed) / (for_each_kept * case.size)


def _blocks_limit(case: Case) -> float:
    """On a CPU it wins only with large blocks and layers, and by less than Numba's kernels."""
    large = min(case.block) >= 32 and case.tokens >= 512 and min(case.shape) >= 1024
    return 0.11 if large and case.dtypes[1] == jnp.float32 else 0


def _tpu_limit(case: Case) -> float:
    """An estimate: a block of side n moves a number for every n multiply-adds, 512 being even."""
    return min(0.5, min(case.block) / 1024) if case.tokens >= 512 else 0


def _cpu(case: Case, density: float) -> Backend:
    return cpu.Cpu(max(1, round(density * case.size)))


def _blocks(case: Case, density: float) -> Backend:
    capacity = round(density * case.blocks)
    if jax.default_backend() == "cpu":
        return Blocks(capacity, case.block, case.precision, max(1, 128 // max(case.block)), 1)
    # An accelerator wants few large operations: one round covers the thinnest planned mask.
    columns = max(n // side for n, side in zip(case.shape, case.block))
    planned = round((case.thinnest or density) * case.blocks)
    return Blocks(capacity, case.block, case.precision, 2, most_chunks(planned, columns, 2))


def _tpu(case: Case, density: float) -> Backend:
    from jaxsparse._products.tpu import Tpu  # Pallas is slow to import

    return Tpu(round(density * case.blocks), case.block, case.precision)


_LIMITS = {"cpu": _cpu_limit, "blocks": _blocks_limit, "tpu": _tpu_limit}
_BUILD = {"cpu": _cpu, "blocks": _blocks, "tpu": _tpu}
