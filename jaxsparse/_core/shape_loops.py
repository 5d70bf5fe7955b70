"""Compiling a function once for all the parameters that look alike."""

import collections
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.sharding import mesh_of
from jaxsparse._core.trees import PyTree
from jaxsparse._core.xla import unfused

Static = TypeVar("Static", bound=Hashable)

# Each branch of a switch takes the arrays of all branches, so its cost grows with their square.
_LONGEST_LOOP = 128


def map_alike(
    function: Callable[[Static, PyTree], PyTree], jobs: Mapping[str, tuple[Static, PyTree]]
) -> dict[str, PyTree]:
    """`{name: function(static, arrays)}`, as one loop for each kind of job.

    Compile time then grows with the number of shapes, not of parameters. The loop picks one
    job's arrays at a time, since stacking them would copy the whole model. On a mesh, equal
    shapes may be sharded differently, so there a loop joins only one layer of repeated blocks.
    """
    mesh = mesh_of([arrays for _, arrays in jobs.values()])
    apart = mesh is not None and not mesh.are_all_axes_manual
    kinds = collections.defaultdict(list)
    for name, (static, arrays) in jobs.items():
        leaves, structure = jax.tree.flatten(arrays)
        kinds[static, structure, *map(jax.typeof, leaves), _role(name) if apart else None].append(
            name
        )

    results: dict[str, PyTree] = {}
    for names in kinds.values():
        static = jobs[names[0]][0]
        for start in range(0, len(names), _LONGEST_LOOP):
            part = names[start : start + _LONGEST_LOOP]
            results.update(zip(part, _loop(function, static, [jobs[name][1] for name in part])))
    return {name: results[name] for name in jobs}


def _role(name: str) -> str:
    """`blocks.3.mlp.kernel` without its 3. In `Dense_3.kernel`, the 3 numbers no block."""
    return re.sub(r"\d+(?=\..+\.)", "", name, count=1)


def _loop(
    function: Callable[[Static, PyTree], PyTree], static: Static, jobs: list[PyTree]
) -> list[PyTree]:
    if len(jobs) == 1:
        return [function(static, jobs[0])]
    stacked = jax.lax.map(lambda i: function(static, _pick(jobs, i)), jnp.arange(len(jobs)))
    # With its index hidden from the compiler, one kernel serves every row.
    rows = list(np.arange(len(jobs), dtype=np.uint32))
    return [_row(stacked, i) for i in unfused(lambda _: rows, rows[::-1])]


def _pick(jobs: list[PyTree], i: jax.Array) -> PyTree:
    """`jobs[i]`. Each array that passes through the switch adds to the compile time."""

    def without_switch(*column: Any) -> jax.Array | None:
        if all(isinstance(value, np.generic) for value in column):
            return jnp.asarray(np.array(column))[i]
        return column[0] if all(value is column[0] for value in column) else None

    rows = [jax.tree.leaves(job) for job in jobs]
    leaves = dict(enumerate(map(without_switch, *rows)))
    rest = [{k: row[k] for k, leaf in leaves.items() if leaf is None} for row in rows]
    leaves |= jax.lax.switch(i, [lambda own=own: own for own in rest])
    return jax.tree.unflatten(jax.tree.structure(jobs[0]), leaves.values())


@jax.jit
def _row(stacked: PyTree, i: jax.Array) -> PyTree:
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, i, keepdims=False), stacked)
