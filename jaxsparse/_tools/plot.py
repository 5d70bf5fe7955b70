"""`plot_masks`: a picture of the masks."""

import math
from typing import TYPE_CHECKING

import numpy as np

from jaxsparse._core.filters import FilterSpec, parse_filter, select
from jaxsparse._core.layout_options import LayoutOptions
from jaxsparse._core.trees import PyTree
from jaxsparse._tools.metrics import masks

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PANELS, _COLUMNS, _MOST_PIXELS = 16, 4, 1024


def plot_masks(opt_state: PyTree, param_filter: FilterSpec = "*") -> "Figure":
    """Draws up to 16 masks, dark for kept. It needs matplotlib (the extra `plot`).

    Args:
      opt_state: the state of a chain that has `sparsify` in it.
      param_filter: which masks to draw, as for `static`.

    Returns:
      The matplotlib figure.

    Example:
      >>> import jax.numpy as jnp, jaxsparse
      >>> state = jaxsparse.sparsify(pattern="2:4").init({"kernel": jnp.ones((8, 8))})
      >>> plot_masks(state).axes[0].get_title()
      'kernel\\n(8, 8), 50.0% sparse'
    """
    from matplotlib import pyplot

    found = masks(opt_state)
    if not found:
        raise ValueError("opt_state has no masks to draw. Give sparsify a level.")
    names = select(parse_filter(param_filter), found)
    shown = names[:_MOST_PANELS]
    columns, rows = min(len(shown), _COLUMNS), math.ceil(len(shown) / _COLUMNS)
    figure = pyplot.figure(figsize=(3.4 * columns, 3.2 * rows), layout="constrained")
    for i, name in enumerate(shown):
        mask, axes = np.asarray(found[name]), figure.add_subplot(rows, columns, i + 1)
        matrix = np.atleast_2d(mask.reshape(LayoutOptions().resolve([name], found)[name].view))
        outputs_first = name.split(".")[-1] == "weight"
        matrix = matrix.reshape((len(matrix), -1) if outputs_first else (-1, matrix.shape[-1]))
        extent = (0, matrix.shape[1], matrix.shape[0], 0)
        axes.imshow(_shrunk(matrix), cmap="Blues", vmin=0, vmax=1, aspect="auto", extent=extent)
        title = f"{name}\n{mask.shape}, {1 - mask.mean():.1%} sparse"
        axes.set_title(title, fontsize=9, parse_math=False)
    if len(names) > len(shown):
        figure.suptitle(f"The first {len(shown)} of {len(names)} masks. Choose with param_filter.")
    return figure


def _shrunk(matrix: np.ndarray) -> np.ndarray:
    """The density in each of at most 1024 by 1024 tiles."""
    for axis, length in enumerate(matrix.shape):
        edges = np.linspace(0, length, min(length, _MOST_PIXELS) + 1).astype(int)
        sums = np.add.reduceat(matrix, edges[:-1], axis, dtype=np.float32)
        matrix = sums / np.expand_dims(np.diff(edges), 1 - axis)
    return matrix
