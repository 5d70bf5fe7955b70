"""Weight compression: keeping weights on an MX grid while they train."""

import jax
import jax.numpy as jnp
import optax

from jaxsparse._core import options as _options
from jaxsparse._core.filters import FilterSpec, parse_filter, require_floating, select
from jaxsparse._core.layouts import check_layouts, layout_of
from jaxsparse._core.options import OptionError
from jaxsparse._core.shape_loops import map_alike
from jaxsparse._core.trees import Arrays, PyTree
from jaxsparse._numerics.mx import FORMATS, Codec, quantise
from jaxsparse._stages import check as _check
from jaxsparse._stages import stage as _stage
from jaxsparse._stages import states as _states
from jaxsparse._stages.states import CompressionState, codecs_of


def compress(
    format: str,
    param_filter: FilterSpec,
    block_size: int = 32,
    axis: int | None = None,
    *,
    stacked_axes: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Keeps weights on an OCP Microscaling (MX) grid.

    What rounding removes is carried in the state and added back on the next step, so small
    updates add up.

    Args:
      format: `mx8`, `mx8-e4m3`, `mx8-e3m4`, `mx9`, `mx10`, `mx10-e2m7`, `mxfp8`, `mxfp8-e4m3`,
        `mxfp8-e5m2`, `mxfp6-e2m3`, `mxfp6-e3m2`, `mxfp4` or `mxint8`.
      param_filter: as for `static`.
      block_size: how many weights along the input axis share one power-of-two scale.
      axis: as for `static`.
      stacked_axes: as for `static`.

    Returns:
      An Optax transformation.

    Example:
      >>> import jaxsparse
      >>> params = {"kernel": jnp.array([[1.0], [0.3]])}
      >>> params, _ = jaxsparse.apply_masks(params, compress("mxfp4", "kernel").init(params))
      >>> params["kernel"].tolist()
      [[1.0], [0.25]]
    """
    chosen, format = parse_filter(param_filter), _options.choice("format", format, FORMATS)
    block_size = _options.integer("block_size", block_size, 1)
    axis = _options.optional_integer("axis", axis)
    stacked_axes = _options.optional_integer("stacked_axes", stacked_axes, 0)
    settings = _states.write_settings(
        _states.without_defaults(
            format=format, block_size=block_size, axis=axis, stacked_axes=stacked_axes
        )
    )

    def init(params: PyTree) -> CompressionState:
        weights = _stage.weights_of(params)
        (names,) = select([chosen], weights)
        require_floating(names, weights)
        for name in names:
            if weights[name].dtype.itemsize < 2:
                raise OptionError(
                    "format",
                    f"{name!r} is {weights[name].dtype}, which cannot hold {format!r}. "
                    "Use bfloat16 or wider weights.",
                )
        layouts = {name: layout_of(name, weights, axis, stacked_axes) for name in names}
        check_layouts(layouts, uses_axes=True, ranks=False)
        residual = {name: _stage.zero_residual(weights[name]) for name in names}
        settled, checksum = _check.at_rest(residual)
        return CompressionState(settings, settled, checksum, _states.mirror(params, residual))

    def update(
        grads: Arrays, state: CompressionState, weights: Arrays
    ) -> tuple[Arrays, CompressionState]:
        _states.check_settings(state.settings, settings)
        _stage.take_again([chosen], state.residual, weights)
        jobs = {name: (codec, weights[name]) for name, codec in codecs_of(state, weights).items()}
        ok, state = _check.check(
            state,
            lambda: map_alike(_off_grid, jobs),
            lambda: {name: weights[name] for name in jobs},
            f"weights have left the {format} grid, or lost what rounding removed",
        )
        return _check.poisoned(grads, ok), state

    return optax.GradientTransformationExtraArgs(
        init, _stage.optax_update(update, lambda state: state.residual)
    )


def _off_grid(codec: Codec, weight: jax.Array) -> jax.Array:
    return jnp.any((quantise(weight, codec) != weight) & ~jnp.isnan(weight))
