"""Weight compression: keeping weights on an MX grid while they train."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxsparse._core import options
from jaxsparse._core.filters import Filter, FilterSpec, parse_filter, require_floating, select
from jaxsparse._core.layout_guess import SIDES, WINDOW
from jaxsparse._core.layout_options import LayoutOptions, LayoutSpec, parse_layout, require_clear
from jaxsparse._core.layouts import Layout
from jaxsparse._core.options import OptionError
from jaxsparse._core.shape_loops import map_alike
from jaxsparse._core.trees import Arrays, PyTree, arrays
from jaxsparse._numerics.mx import FORMATS, Codec, block_scales, quantise, round_to_scale
from jaxsparse._stages import check, stored
from jaxsparse._stages.interface import Constraint, StageState
from jaxsparse._stages.stage import Advanced, Stage, weights_of, zeros_beside


def compress(
    format: str,
    param_filter: FilterSpec,
    block_size: int = 32,
    axis: int | None = None,
    *,
    layout: LayoutSpec = None,
    stacked_axes: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Keeps weights on an OCP Microscaling (MX) grid.

    What rounding removes is carried in the state and added back on the next step, so small
    updates add up.

    Args:
      format: `mx8`, `mx8-e4m3`, `mx8-e3m4`, `mx9`, `mx10`, `mx10-e2m7`, `mxfp8`, `mxfp8-e4m3`,
        `mxfp8-e5m2`, `mxfp6-e2m3`, `mxfp6-e3m2`, `mxfp4` or `mxint8`.
      param_filter: as for `sparsify`.
      block_size: how many weights along the input axis share one power-of-two scale.
      axis, layout, stacked_axes: as for `sparsify`.

    Returns:
      An Optax transformation.

    Example:
      >>> import jaxsparse
      >>> params = {"kernel": jnp.array([[1.0], [0.3]])}
      >>> params, _ = jaxsparse.apply_masks(params, compress("mxfp4", "kernel").init(params))
      >>> params["kernel"].tolist()
      [[1.0], [0.25]]
    """
    chosen, format = parse_filter(param_filter), options.choice("format", format, FORMATS)
    block_size = options.integer("block_size", block_size, 1)
    axes = parse_layout(layout, axis, stacked_axes)
    return _Compression(chosen, axes, format, block_size).transformation()


def codec_of(format: str, block_size: int, layout: Layout) -> Codec:
    """Blocks along a weight's input axis."""
    return Codec(format, block_size, layout.view, layout.inputs, layout.order)


def layouts_to_round(
    chosen: Filter, options: LayoutOptions, weights: Arrays, format: str, block_size: int
) -> dict[str, Layout]:
    """The layouts of the chosen weights. Refuses a narrow dtype, and doubts about the blocks."""
    names = select(chosen, weights, options)
    require_floating(names, weights)
    for name in names:
        if weights[name].dtype.itemsize < 2:
            problem = f"{name!r} is {weights[name].dtype}, which cannot hold {format!r}."
            raise OptionError("format", f"{problem} Use bfloat16 or wider weights.")
    layouts = options.resolve(names, weights)
    options.check(layouts, weights)
    require_clear(layouts, [SIDES])
    ragged = {name: x for name, x in layouts.items() if x.view[x.inputs] % block_size}
    require_clear(ragged, [WINDOW])
    return layouts


@dataclasses.dataclass
class _OnGrid(Constraint):
    codec: Codec
    residual: jax.Array

    def project(self, total: jax.Array, origin: jax.Array | None) -> jax.Array:
        rounded = quantise(total, self.codec)
        if origin is None:
            return rounded
        # From an off-grid weight, the difference may need more bits than an update has. Zero is
        # always within reach, so the weight stops there for a step, and the residual has the rest.
        is_missed = origin + (rounded - origin) != rounded
        return jnp.where(is_missed & jnp.isfinite(rounded), 0, rounded)


class _Fields(NamedTuple):
    settings: stored.Settings
    settled: jax.Array | None
    checksum: jax.Array
    residual: PyTree


class CompressionState(_Fields, StageState):  # type: ignore[misc]
    """The state of `compress`."""

    __slots__ = ()
    kind, order = "compress", 2

    def taken(self) -> Arrays:
        return arrays(self.residual)

    def describe(self, weights: Arrays) -> dict[str, dict[str, Any]]:
        """Each parameter's `format`, `layout` and `codec`."""
        settings, facts = stored.read_settings(self.settings), {}
        stored.check_fit(self.taken(), weights)
        for name, layout in LayoutOptions.restored(settings).resolve(self.taken(), weights).items():
            codec = codec_of(settings["format"], settings["block_size"], layout)
            facts[name] = {"format": codec.format, "layout": layout, "codec": codec}
        return facts

    def constraints(self, weights: Arrays) -> dict[str, Constraint]:
        facts = self.describe(weights)
        return {n: _OnGrid(facts[n]["codec"], residual) for n, residual in self.taken().items()}

    def faults(self, weights: Arrays) -> Arrays:
        jobs = {name: (own["codec"], weights[name]) for name, own in self.describe(weights).items()}
        flags = map_alike(_is_off_grid, jobs)
        return {f"{n!r} has left the {jobs[n][0].format} grid": flag for n, flag in flags.items()}

    def fixed(self, weights: Arrays) -> tuple[str, Arrays]:
        words = "compressed weights have lost what rounding removed"
        return words, {name: weights[name] for name in self.taken()}


def _is_off_grid(codec: Codec, weight: jax.Array) -> jax.Array:
    """A block whose peak is above the format's largest value is on the grid at twice the scale."""
    element, blocks = FORMATS[codec.format], codec.to_blocks(weight.astype(jnp.float32))
    scales = block_scales(blocks, codec.axis + 1, element, saturate=False)
    return jnp.any((round_to_scale(blocks, scales, element) != blocks) & ~jnp.isnan(blocks))


class _Compression(Stage):
    def __init__(self, chosen: Filter, layout: LayoutOptions, format: str, block_size: int) -> None:
        super().__init__()
        self.chosen, self.layout, self.format, self.block_size = chosen, layout, format, block_size

    def init(self, params: PyTree) -> CompressionState:
        weights = weights_of(params)
        names = list(
            layouts_to_round(self.chosen, self.layout, weights, self.format, self.block_size)
        )
        residual = {name: zeros_beside(weights[name]) for name in names}
        settings = stored.unless_placeholder(params, self._settings(names, weights))
        settled, checksum = check.at_init(residual)
        return CompressionState(settings, settled, checksum, stored.shaped_like(params, residual))

    def advance(self, grads: Arrays, state: Any, weights: Arrays, ok: Any) -> Advanced:
        (names,) = stored.taken_at_init([(self.chosen, self.layout)], state.residual, weights)
        stored.check_settings(state.settings, self._settings(names, weights))
        return grads, state, ok

    def _settings(self, names: list[str], weights: Arrays) -> stored.Settings:
        layout = self.layout.stored(names, weights)
        values = stored.without_defaults(format=self.format, block_size=self.block_size, **layout)
        return stored.write_settings(values)
