"""What a weight's own values show: its zeros, its dead outputs and its N:M pattern."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.layouts import Layout, transposed
from jaxsparse._core.reductions import any_of
from jaxsparse._numerics.mask_bits import tally

_GROUP_SIZES = (4, 8, 16, 32)


def on_host(array: Any) -> np.ndarray:
    """All of `array`, even if other processes hold parts of it."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def is_nonzero(weight: Any) -> Any:
    """`weight != 0` for JAX or NumPy. It reads the bits, since XLA takes subnormals for zero."""
    if not jnp.issubdtype(weight.dtype, jnp.floating) or weight.dtype.itemsize not in (2, 4, 8):
        return weight != 0
    unsigned = np.dtype(f"u{weight.dtype.itemsize}")
    return weight.view(unsigned) & unsigned.type(np.iinfo(unsigned).max >> 1) != 0


def dead_outputs(alive: Any, layout: Layout) -> Any:
    """How many outputs, over all the layers of a stack, have no weight that is `alive`."""
    if isinstance(alive, np.ndarray):
        return (~alive.any(layout.axes("iew"))).sum()
    return tally(~any_of(alive, layout.axes("iew")))


def n_of_m(alive: np.ndarray, layout: Layout) -> str | None:
    """The tightest N:M pattern that `alive` has along its inputs.

    A very sparse matrix has few weights in any long group by chance. So a pattern counts only if
    most of its groups are full, or if it is within the 2:4 that hardware asks for.
    """
    if np.count_nonzero(alive) in (0, alive.size):
        return None
    rows = np.moveaxis(transposed(alive, layout.order).reshape(layout.view), layout.inputs, 0)
    in_group, size, found = rows.view(np.uint8), 1, []
    while size < _GROUP_SIZES[-1] and len(in_group) % 2 == 0:
        in_group, size = in_group[0::2] + in_group[1::2], 2 * size
        most = int(in_group.max())
        is_full = most < size and 2 * np.count_nonzero(in_group == most) > in_group.size
        if size in _GROUP_SIZES and (is_full or (size == 4 and most <= 2)):
            found.append((most / size, size, most))
    return "{2}:{1}".format(*min(found)) if found else None
