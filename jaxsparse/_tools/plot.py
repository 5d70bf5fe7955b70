"""`plot_masks`: a picture of the masks."""

import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxsparse._core.filters import FilterSpec, parse_filter, select
from jaxsparse._core.layouts import Layout
from jaxsparse._core.trees import PyTree, arrays
from jaxsparse._stages.stage import facts_of, stages_in
from jaxsparse._tools.batched import first_replica, runs_of, weights_have_runs
from jaxsparse._tools.metrics import masks
from jaxsparse._tools.values import on_host

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# At this resolution a panel has a pixel for each tile, so that none is blended or skipped.
_MOST_PANELS, _COLUMNS, _MOST_TILES, _DOTS_PER_INCH = 16, 4, 400, 180


def plot_masks(
    opt_state: PyTree, param_filter: FilterSpec = "*", *, params: PyTree = None
) -> "Figure":
    """Draws up to 16 masks, inputs by outputs, dark for kept. It needs the extra `plot`.

    Args:
      opt_state: the state of a chain that has `sparsify` in it.
      param_filter: which masks to draw, as for `sparsify`.
      params: the weights. They are needed only where a bias shows a layout that no name does.
        Such a mask is otherwise drawn as it is stored.

    Returns:
      The matplotlib figure.

    Example:
      >>> import jax.numpy as jnp, jaxsparse
      >>> state = jaxsparse.sparsify(pattern="2:4").init({"kernel": jnp.ones((8, 8))})
      >>> plot_masks(state).axes[0].get_title()
      'kernel\\n(8, 8), 50.0% sparse'
    """
    from matplotlib import pyplot

    states, weights = stages_in(opt_state), arrays(params)
    if weights_have_runs(weights, states):
        weights = first_replica(weights, runs_of(states))
    states = first_replica(states, runs_of(states))
    found = masks(states)
    if not found:
        raise ValueError("opt_state has no masks to draw. Give sparsify a level.")
    shapes: Any = {n: jax.ShapeDtypeStruct(mask.shape, "float32") for n, mask in found.items()}
    facts = facts_of([state for state in states if state.sparsity is not None], weights or shapes)

    names = select(parse_filter(param_filter), found)
    shown = names[:_MOST_PANELS]
    columns, rows = min(len(shown), _COLUMNS), math.ceil(len(shown) / _COLUMNS)
    size = (3.4 * columns, 3.5 * rows)
    figure = pyplot.figure(figsize=size, dpi=_DOTS_PER_INCH, layout="constrained")
    for i, name in enumerate(shown):
        axes = figure.add_subplot(rows, columns, i + 1)
        _draw(axes, name, on_host(found[name]), facts[name]["layout"])
    if len(names) > len(shown):
        figure.suptitle(f"The first {len(shown)} of {len(names)} masks. Choose with param_filter.")
    return figure


def _draw(axes: "Axes", name: str, mask: np.ndarray, layout: Layout) -> None:
    if layout.doubts:
        matrix, labels = mask.reshape(-1, mask.shape[-1]), ["rows, as stored", "columns"]
    else:
        matrix = layout.to_matrices(mask).reshape(-1, layout.size("o"))
        words = {"s": "layers", "w": "window", "i": "inputs", "e": "rows"}
        letters = dict.fromkeys("s" * layout.stacked + layout.letters.replace("o", ""))
        labels = [" x ".join(words[letter] for letter in letters), "outputs"]

    tile = [math.ceil(length / _MOST_TILES) for length in matrix.shape]
    density = _densities(matrix, tile)
    axes.imshow(
        density,
        cmap="Blues",
        vmin=0,
        vmax=density.max() or 1,
        aspect="auto",
        interpolation="nearest",
        extent=(0, matrix.shape[1], matrix.shape[0], 0),
    )
    title = f"{name}\n{mask.shape}, {1 - mask.mean():.1%} sparse"
    axes.set_title(title, fontsize=9, parse_math=False)
    if tile != [1, 1]:
        labels[1] += f" (shade: density in {tile[0]} x {tile[1]} tiles)"
    axes.set_ylabel(labels[0], fontsize=8)
    axes.set_xlabel(labels[1], fontsize=8)
    axes.tick_params(labelsize=7)
    axes.locator_params(integer=True)


def _densities(matrix: np.ndarray, tile: list[int]) -> np.ndarray:
    """The share of kept weights in each tile."""
    for axis, length in enumerate(matrix.shape):
        starts = np.arange(0, length, tile[axis])
        sums = np.add.reduceat(matrix, starts, axis, dtype=np.float32)
        matrix = sums / np.expand_dims(np.diff(starts, append=length), 1 - axis)
    return matrix
