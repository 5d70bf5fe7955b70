"""How many units each layer keeps."""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np

from jaxsparse._calibration.layers import Layers
from jaxsparse._calibration.pruning import Selection
from jaxsparse._calibration.statistics import Statistics, input_norms
from jaxsparse._calibration.walk import Walk
from jaxsparse._masks.plan import Plan

_BINS = 1 << 14  # the upper bits of a float32


def kept_counts(plans: Iterable[Plan], walk: Walk) -> dict[Layers, np.ndarray]:
    """The `counts` of `Selection.best`."""
    counts: dict[Layers, np.ndarray] = {}
    norms: dict[Layers, Statistics] = {}
    for plan in plans:
        own = [layers for layers in walk.plain + walk.order if layers.name in plan.grids]
        by_name = plan.counts(plan.rule.level(0, 0))
        if plan.rule.distribution == "global":
            norms = norms or dict(walk.measured(input_norms, walk.weights, walk.original))
            histograms = [_histograms(plan, x, walk, norms.get(x)) for x in own]
            shares = _share_out(np.concatenate(histograms), int(by_name[plan.names[0]]))
            ends = np.cumsum([len(histogram) for histogram in histograms])
            counts |= dict(zip(own, np.split(shares[:, None], ends[:-1])))
            continue
        for layers in own:
            count, depth = np.asarray(by_name[layers.name]), layers.layout.size("s")
            by_layer = count.reshape(depth, -1) if count.size > 1 else np.full((depth, 1), count)
            counts[layers] = by_layer[list(layers.indices)]
    return counts


def _histograms(
    plan: Plan, layers: Layers, walk: Walk, statistics: Statistics | None
) -> np.ndarray:
    """For each layer, how many units have each share of its output's energy.

    Raw scores would not do, since one layer's outputs may be a thousand times another's.
    """
    energy = walk.original(layers).astype(jnp.float32) ** 2
    if statistics is not None:
        energy *= statistics.hessian + jnp.median(statistics.hessian) / 10 + 1e-30
    rows = energy.reshape(len(layers.indices), -1)
    shares = rows / jnp.maximum(rows.sum(axis=1, keepdims=True), 1e-37)
    keys = np.asarray(Selection.of(plan.rule, layers).keys(shares.reshape(energy.shape))) >> 18
    return np.stack([np.bincount(layer.ravel(), minlength=_BINS) for layer in keys])


def _share_out(histograms: np.ndarray, total: int) -> np.ndarray:
    """How many of the `total` best units are in each layer. None is left empty."""
    layers = np.arange(len(histograms))
    best_first = histograms[:, ::-1].copy()
    best_first[layers, np.argmax(best_first > 0, axis=1)] -= 1  # each keeps its best unit
    ranked = best_first.T.ravel()
    taken = np.clip(total - len(layers) - (np.cumsum(ranked) - ranked), 0, ranked)
    return 1 + taken.reshape(_BINS, -1).sum(axis=0)
