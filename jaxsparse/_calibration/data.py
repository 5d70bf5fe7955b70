"""Reading calibration data."""

import collections
import functools
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.options import OptionError, is_mapping
from jaxsparse._core.trees import PyTree

MOST_BATCHES = 4096


def read_batches(model: Any, data: Any) -> list[PyTree]:
    """The batches in `data`, checked."""
    if not callable(model):
        problem = "is missing" if model is None else f"got a {type(model).__name__}"
        raise OptionError("model", f"{problem}. Give a function of (params, batch).")
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        problem = "is missing" if data is None else f"got a {type(data).__name__}"
        raise OptionError("data", f"{problem}. Give batches for model, such as [batch].")
    if is_mapping(data) or isinstance(data, str | bytes):
        raise OptionError("data", f"got a {type(data).__name__}. Give batches, such as [batch].")
    batches = []
    for index, batch in enumerate(itertools.islice(data, MOST_BATCHES + 1)):
        if index == MOST_BATCHES:
            raise OptionError(
                "data",
                f"has more than {MOST_BATCHES} batches, and all are held in memory. A few thousand "
                "tokens or a few hundred images do: take some with itertools.islice.",
            )
        batches.append(jax.tree.map(functools.partial(_checked_copy, index), batch))
        if not any(leaf.size for leaf in arrays_in(batches[-1])):
            raise OptionError("data", f"batch {index} is empty. Give batches that hold arrays.")
    if not batches:
        raise OptionError("data", "has no batches. If it is an iterator, it has been used up.")
    return batches


def _checked_copy(index: int, leaf: Any) -> Any:
    if not hasattr(leaf, "dtype"):
        return leaf
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf
    values = np.array(leaf)  # a loader may fill the same buffer again
    if values.dtype.kind in "OSU":
        return tuple(values.ravel().tolist())
    if not np.isfinite(values).all():
        raise OptionError("data", f"batch {index} holds NaN or infinity. Leave it out.")
    return jnp.asarray(values)


def arrays_in(batch: PyTree) -> list[jax.Array]:
    """The batch, less what is static."""
    return [leaf for leaf in jax.tree.leaves(batch) if isinstance(leaf, jax.Array)]


def by_shape(batches: Iterable[PyTree]) -> list[list[PyTree]]:
    """The batches that share a program: their arrays have one shape, and all else is equal."""
    alike = collections.defaultdict(list)
    for batch in batches:
        leaves, structure = jax.tree.flatten(batch)
        kinds = [jax.typeof(x) if isinstance(x, jax.Array) else repr(x) for x in leaves]
        alike[structure, *kinds].append(batch)
    return list(alike.values())
