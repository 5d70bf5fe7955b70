"""Compiling a function once for all the parameters that look alike."""

import collections
import functools
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.sharding import mesh_of
from jaxsparse._core.trees import PyTree
from jaxsparse._core.xla import opaque

Static = TypeVar("Static", bound=Hashable)

# Each branch of a switch is traced with the arrays of all branches, so more of them would make the
# cost quadratic. With fewer, each would stack a larger part of the model.
_MOST_BATCHES = 16


def map_alike(
    function: Callable[[Static, PyTree], PyTree], jobs: Mapping[str, tuple[Static, PyTree]]
) -> dict[str, PyTree]:
    """`{name: function(static, arrays)}`, as one loop for each kind of job.

    Compile time then grows with the number of shapes, not of parameters. The loop stacks a few
    jobs' arrays at a time, since stacking them all would copy the whole model. For the same
    reason, a function may stand in for some arrays, and is called when their turn comes. Jobs with
    equal `static` must get equal types from it.

    On a mesh, equal shapes may be sharded differently, so there a loop joins only one layer of
    repeated blocks.
    """
    every = jax.tree.leaves([arrays for _, arrays in jobs.values()])
    mesh = mesh_of([leaf for leaf in every if not callable(leaf)])
    apart = mesh is not None and not mesh.are_all_axes_manual
    kinds: dict[tuple[Any, ...], list[str]] = collections.defaultdict(list)
    for name, (static, arrays) in jobs.items():
        leaves, structure = jax.tree.flatten(arrays)
        types = [None if callable(leaf) else jax.typeof(leaf) for leaf in leaves]
        kinds[static, structure, *types, _role(name) if apart else None].append(name)

    results: dict[str, PyTree] = {}
    for (static, *_), names in kinds.items():
        alike = [jobs[name][1] for name in names]
        results.update(zip(names, _loop(functools.partial(function, static), alike)))
    return {name: results[name] for name in jobs}


def _role(name: str) -> str:
    """`blocks.3.mlp.kernel` without its 3. In `Dense_3.kernel`, the 3 numbers no block."""
    return re.sub(r"\d+(?=\..+\.)", "", name, count=1)


def _loop(function: Callable[[PyTree], PyTree], jobs: list[PyTree]) -> list[PyTree]:
    if len(jobs) == 1:
        return [function(jax.tree.map(_loaded, jobs[0]))]
    size = -(-len(jobs) // _MOST_BATCHES)
    # The last job is repeated to fill its batch.
    batches = np.pad(np.arange(len(jobs)), (0, -len(jobs) % size), "edge").reshape(-1, size)

    # A column has one leaf of every job. Only arrays that differ need to pass through the switch.
    columns = dict(enumerate(zip(*map(jax.tree.leaves, jobs))))
    shared = {k: own[0] for k, own in columns.items() if all(leaf is own[0] for leaf in own)}
    rest = {k: own for k, own in columns.items() if k not in shared}
    scalars = {k: jnp.array(own)[batches] for k, own in rest.items() if _is_scalar(own[0])}
    large = {k: own for k, own in rest.items() if k not in scalars}

    def stack(batch: Sequence[int]) -> dict[int, PyTree]:
        return {k: _stacked([_loaded(own[i]) for i in batch]) for k, own in large.items()}

    def run_job(own: dict[int, PyTree]) -> PyTree:
        leaves = [own[k] if k in own else _loaded(shared[k]) for k in columns]
        return function(jax.tree.unflatten(jax.tree.structure(jobs[0]), leaves))

    def run_batch(inputs: tuple[jax.Array, dict[int, jax.Array]]) -> PyTree:
        index, own = inputs
        own |= jax.lax.switch(index, [functools.partial(stack, batch) for batch in batches])
        return jax.lax.scan(lambda _, job: (None, run_job(job)), None, own, length=size)[1]

    results = jax.lax.map(run_batch, (jnp.arange(len(batches)), scalars))
    results = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), results)
    return [_row(results, i) for i in opaque(list(np.arange(len(jobs), dtype=np.uint32)))]


def _loaded(leaf: Any) -> PyTree:
    return leaf() if callable(leaf) else leaf


def _is_scalar(leaf: Any) -> bool:
    return not callable(leaf) and jnp.ndim(leaf) == 0


def _stacked(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


@jax.jit
def _row(stacked: PyTree, i: jax.Array) -> PyTree:
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, i, keepdims=False), stacked)
