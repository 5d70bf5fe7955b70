"""One-shot quantisation."""

from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxsparse._calibration import rounding
from jaxsparse._calibration.data import read_batches
from jaxsparse._calibration.layers import Layers
from jaxsparse._calibration.statistics import Statistics, with_errors
from jaxsparse._calibration.walk import Walk, program_layouts, require_agreement
from jaxsparse._core import options
from jaxsparse._core.filters import FilterSpec, parse_filter
from jaxsparse._core.layout_options import LayoutSpec, parse_layout
from jaxsparse._core.layouts import Layout
from jaxsparse._core.trees import PyTree, put
from jaxsparse._numerics.mx import FORMATS
from jaxsparse._stages.compression import codec_of, layouts_to_round
from jaxsparse._stages.stage import weights_of


def quantize(
    params: PyTree,
    format: str,
    param_filter: FilterSpec = None,
    model: Callable[[PyTree, Any], Any] | None = None,
    data: Iterable[Any] | None = None,
    *,
    block_size: int = 32,
    layout: LayoutSpec = None,
    axis: int | None = None,
    stacked_axes: int | None = None,
) -> PyTree:
    """Puts a trained model's weights on an MX grid in one shot. Every zero stays a zero.

    Each block gets the scale that rounds it best. With `model` and `data`, the weights that are
    rounded later also make up for the error of those before them. To fine-tune the result on its
    grid, use `compress`.

    Args:
      params: the weights. They are left as they are.
      format: as for `compress`.
      param_filter: as for `sparsify`. By default, the weight matrices.
      model, data: as for `prune`.
      block_size: as for `compress`.
      layout, axis, stacked_axes: as for `sparsify`. With `model`, none is needed.

    Returns:
      The quantised weights, in their dtypes. `save` and `to_huggingface` store them packed.

    Example:
      >>> import jax.numpy as jnp
      >>> quantize({"kernel": jnp.array([[7.9], [0.0], [2.2]])}, "mxfp4")["kernel"].tolist()
      [[8.0], [0.0], [2.0]]
    """
    format, weights = options.choice("format", format, FORMATS), weights_of(params)
    block_size = options.integer("block_size", block_size, 1)
    given = parse_layout(layout, axis, stacked_axes)
    batches = [] if model is None and data is None else read_batches(model, data)
    axes = program_layouts(model, params, batches) if batches else given
    layouts = layouts_to_round(parse_filter(param_filter), axes, weights, format, block_size)
    if model is None:
        codecs = {name: codec_of(format, block_size, own) for name, own in layouts.items()}
        return put(params, {name: rounding.nearest(codecs[name], weights[name]) for name in codecs})

    def solve(layers: Layers, matrices: jax.Array, statistics: Statistics | None) -> jax.Array:
        one, dtype = layers.matrix_layout, weights[layers.name].dtype
        stack = Layout("s" + one.letters, (len(layers.indices), *one.shape))
        codec = codec_of(format, block_size, stack)
        if statistics is None:
            return rounding.nearest(codec, matrices.astype(dtype))
        return rounding.corrected(codec, layers.feature_groups, dtype, matrices, statistics)

    require_agreement(given, layouts, weights)
    return Walk(model, params, batches, layouts).solve(with_errors, solve, "Quantising")
