"""One pass through a model: each layer is measured, then solved, and later ones see the result."""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._calibration.data import arrays_in, by_shape
from jaxsparse._calibration.layers import Layers
from jaxsparse._calibration.program import Program, Site, unreachable
from jaxsparse._calibration.statistics import Statistics, with_errors
from jaxsparse._calibration.stream import Stream
from jaxsparse._core.layout_options import LayoutOptions, ProgramLayouts
from jaxsparse._core.layouts import Layout
from jaxsparse._core.options import OptionError
from jaxsparse._core.trees import Arrays, PyTree, arrays, put
from jaxsparse._tracing.layouts import layouts as read_layouts

Measure = Callable[[Stream, Stream, Sequence[Site]], Iterator[Statistics]]
# The new (groups, inputs, outputs), from the old. A weight without inputs has no statistics.
Solve = Callable[[Layers, jax.Array, Statistics | None], jax.Array]


def program_layouts(model: Any, params: PyTree, batches: Sequence[PyTree]) -> LayoutOptions:
    """The layouts that the model shows on any of the batches."""
    found = ProgramLayouts()
    for alike in by_shape(batches):
        try:
            own: Any = read_layouts(model, params, alike[0])
        except Exception as error:
            shapes = jax.tree.map(jnp.shape, alike[0])
            error.add_note(
                f"This was model(params, batch), on a batch of shape {shapes}. Each item of data "
                "is one batch, so for a single array give [array]."
            )
            raise
        found.update(own)
        found.out_of_sight |= own.out_of_sight
    if not found and not found.out_of_sight:
        raise OptionError("model", "multiplies by none of its first argument. It must use params.")
    return LayoutOptions(found)


def require_agreement(given: LayoutOptions, found: Mapping[str, Layout], weights: Arrays) -> None:
    """Refuses layout options that the model contradicts."""
    if given == LayoutOptions():
        return
    for name, layout in given.resolve(found, weights).items():
        if "e" not in found[name].letters and layout.letters != found[name].letters:
            raise OptionError(
                "layout",
                f"makes {name!r} {layout.letters!r}, but model uses it as {found[name].letters!r}. "
                "Leave layout, axis and stacked_axes out, since model shows them.",
            )


class Walk:
    """A model and its data, ready to be walked through. `layouts` names the weights to change."""

    def __init__(
        self,
        model: Callable[..., Any],
        params: PyTree,
        batches: Sequence[PyTree],
        layouts: Mapping[str, Layout],
    ) -> None:
        self.params, self.layouts = params, layouts
        self.weights = {name: _on_one_device(leaf) for name, leaf in arrays(params).items()}
        for name in layouts:
            if not jnp.isfinite(self.weights[name]).all():
                raise OptionError("params", f"{name!r} holds NaN or infinity. Mend it first.")
        multiplied = {name: x for name, x in layouts.items() if "i" in x.letters}
        self.programs = {
            Program(model, params, self.weights, same[0], multiplied): list(map(arrays_in, same))
            for same in by_shape(batches)
        }
        self.order = list(dict.fromkeys(x for program in self.programs for x in program.sites))
        used: dict[str, list[int]] = collections.defaultdict(list)
        for layers in self.order:
            used[layers.name] += layers.indices
        if missed := [n for n, x in multiplied.items() if sorted(used[n]) != [*range(x.size("s"))]]:
            raise unreachable(missed)
        # Embeddings and vectors multiply nothing, so no data bears on them.
        self.plain = [
            x for n in layouts if n not in multiplied for x in Layers.all_of(n, layouts[n])
        ]
        self.compiled: dict[str, Any] = {}

    def solve(self, measure: Measure, solve: Solve, title: str) -> PyTree:
        """The parameters, with every chosen layer solved. The others are the same objects."""
        from tqdm import tqdm

        # The results gather on the host, where one layer of a stack can be written in place.
        results = {n: np.empty(x.shape, self.weights[n].dtype) for n, x in self.layouts.items()}
        solved: set[Layers] = set()

        def finish(layers: Layers, statistics: Statistics | None) -> None:
            weights = self.original(layers).astype(jnp.float32)
            layers.write(results[layers.name], solve(layers, weights, statistics))
            solved.add(layers)

        def current(layers: Layers) -> jax.Array:
            return layers.read(results[layers.name]) if layers in solved else self.original(layers)

        with jax.default_matmul_precision("highest"):
            for layers in self.plain:
                finish(layers, None)
            changed = {
                x.name: results[x.name].reshape(self.weights[x.name].shape) for x in self.plain
            }
            steps = self.measured(measure, self.weights | changed, current)
            for layers, statistics in tqdm(steps, title, len(self.order), unit="layer", delay=2):
                finish(layers, statistics)
        before = arrays(self.params)
        return put(self.params, {n: _placed_like(before[n], results.pop(n)) for n in self.layouts})

    def original(self, layers: Layers) -> jax.Array:
        """Some layers, as they were given."""
        return layers.read(self.weights[layers.name])

    def measured(
        self, measure: Measure, weights: dict[str, Any], matrices: Callable[[Layers], jax.Array]
    ) -> Iterator[tuple[Layers, Statistics]]:
        """Each layer with its statistics, in the model that has these weights and matrices."""
        pairs = [
            (
                Stream(program, weights, batches, matrices, self.compiled),
                Stream(program, self.weights, batches, self.original, self.compiled),
            )
            for program, batches in self.programs.items()
        ]
        for layers in self.order:
            total = None
            for stream, original in pairs:
                if sites := stream.program.sites.get(layers):
                    stream.advance(sites[0].position)
                    if measure is with_errors:
                        original.advance(sites[0].position)
                    for statistics in measure(stream, original, sites):
                        total = statistics if total is None else _add(total, statistics)
            assert total is not None
            if not _is_finite(total):
                raise OptionError(
                    "data",
                    f"makes NaN or infinity by the time it reaches {layers.name!r}. Check that "
                    "model(params, batch) is finite, and that every token is in the vocabulary.",
                )
            yield layers, total


@functools.partial(jax.jit, donate_argnums=0)
def _add(total: Statistics, more: Statistics) -> Statistics:
    return jax.tree.map(jnp.add, total, more)


@jax.jit
def _is_finite(statistics: Statistics) -> jax.Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(statistics)]).all()


def _on_one_device(leaf: Any) -> jax.Array:
    if isinstance(leaf, jax.core.Tracer):
        raise OptionError(
            "params", "are traced, but calibration needs values. Call it outside jit."
        )
    is_spread = isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) > 1
    return jnp.asarray(np.asarray(leaf) if is_spread else leaf)


def _placed_like(old: Any, new: Any) -> jax.Array:
    """`new`, on the devices that hold `old`."""
    sharding = old.sharding if getattr(old, "committed", False) else None
    return jax.device_put(new.reshape(old.shape), sharding)
