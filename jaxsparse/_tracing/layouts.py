"""`layouts`: each weight's layout, read from the operation that uses it."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._core.compat import inner_jaxprs
from jaxsparse._core.default_filter import default_filter
from jaxsparse._core.layout_options import ProgramLayouts
from jaxsparse._core.layouts import Layout
from jaxsparse._core.trees import PyTree, arrays
from jaxsparse._tracing.interpreter import Handler, Operation, interpret
from jaxsparse._tracing.products import layout_from, products_in
from jaxsparse._tracing.weight import Weight, follow


def layouts(
    function: Callable[..., Any], params: PyTree, *args: Any, **kwargs: Any
) -> dict[str, str]:
    """Reads the layout of each weight from the model's own program, with shapes alone.

    It follows a weight through casts, transposes, reshapes, arithmetic on weights alone, `jit`,
    `scan`, `remat`, `cond` and custom derivatives, to the product, convolution or look-up.

    Args:
      function: `function(params, *args)`, such as a Flax model's `apply`, or a loss.
      params: the weights, or their `jax.ShapeDtypeStruct`s.
      *args: the function's other arguments, or their shapes.
      **kwargs: its keyword arguments, which are passed as they are.

    Returns:
      `{name: letters}` for the option `layout`, with one letter for each axis: `i` input,
      `o` output, `s` a stack of layers, `w` a convolution's window, `e` rows that are looked up.
      A weight that is used in two ways has the layout of its look-up, or else of its first use.

    Example:
      >>> params = {"up": jnp.ones((8, 4)), "down": jnp.ones((8, 2)), "b": jnp.ones(2)}
      >>> layouts(lambda p, x: (p["up"] @ x) @ p["down"] + p["b"], params, jnp.ones(4))
      {'down': 'io', 'up': 'oi'}
    """
    reader = _Reader()
    run_on_shapes(functools.partial(function, **kwargs), reader, params, *args)
    result = ProgramLayouts(sorted(reader.found.items()))
    result.out_of_sight = frozenset(reader.out_of_sight - result.keys())
    return result


class _Reader:
    """A handler that notes each weight's use, and follows what is computed from weights alone."""

    def __init__(self) -> None:
        self.found: dict[str, str] = {}
        self.joined: dict[str, set[str]] = collections.defaultdict(set)  # by concatenation
        self.out_of_sight: set[str] = set()

    def __call__(self, operation: Operation) -> list[Any] | None:
        for weight, layout in _uses(operation):
            for name in {weight.name, *self.joined[weight.name]} - {""}:
                if name not in self.found or "e" in layout.letters:
                    self.found[name] = layout.letters
        weights = [value for value in operation.inputs if isinstance(value, Weight)]
        if any(inner_jaxprs(operation.eqn)):
            if operation.name in ("shard_map", "pallas_call", "custom_partitioning"):
                self.out_of_sight.update(weight.name for weight in weights)
            return None
        if not weights or any(jnp.ndim(x) for x in operation.inputs if not isinstance(x, Weight)):
            return None
        return [self._derived(operation, weights, output) for output in operation.run()]

    def _derived(self, operation: Operation, weights: list[Weight], output: Any) -> Any:
        """Such as a standardised weight, an LSTM's joined gates, or a sum with LoRA factors."""
        followed = follow(operation.eqn, operation.inputs, output)
        named = [weight for weight in weights if weight.name]
        if isinstance(followed, Weight) and (followed.name or not named):
            return followed
        if named and operation.name == "concatenate":
            axes = [[[f.axis for f in factors] for factors in weight.axes] for weight in named]
            self.joined[named[0].name] |= {w.name for w, own in zip(named, axes) if own == axes[0]}
            return named[0].changed(output)
        alike = [weight for weight in named if weight.value.shape == output.shape]
        if alike and operation.name != "dot_general":
            return alike[0].changed(output)
        return Weight.stored("", output)  # no weight itself, but no data either


def run_on_shapes(
    function: Callable[..., Any], handler: Handler, params: PyTree, *args: Any
) -> Any:
    """Shows `handler` every operation of a program, following all matrices. Returns its jaxpr."""
    names = [
        name
        for name, leaf in arrays(params).items()
        if len(leaf.shape) > 1 and jnp.issubdtype(leaf.dtype, jnp.floating)
    ]
    leaves, structure = jax.tree.flatten((params, *args))
    traced = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "dtype")}

    def run(traced: dict[int, Any]) -> None:
        arguments = jax.tree.unflatten(structure, (dict(enumerate(leaves)) | traced).values())
        interpret(function, handler, names, everywhere=True)(*arguments)

    return jax.make_jaxpr(run)(traced)


def _uses(operation: Operation) -> Iterator[tuple[Weight, Layout]]:
    products = [product for product in products_in(operation) if product.weight.name]
    if len(products) == 2:  # learned latents go into a layer, and are none themselves
        layers = [p for p in products if default_filter(p.weight.name, p.weight.value)]
        products = layers or products
    for product in products:
        yield product.weight, product.layout
    numbers, side, roles = operation.eqn.params.get("dimension_numbers"), 0, {}
    if operation.name == "gather":
        roles = dict.fromkeys(numbers.start_index_map, "e")
    elif operation.name == "ragged_dot_general":
        numbers, side = operation.eqn.params["ragged_dot_dimension_numbers"], 1
        roles = dict.fromkeys(numbers.dot_dimension_numbers[0][1], "i")
        roles |= dict.fromkeys(numbers.rhs_group_dimensions, "s")
    weight = operation.inputs[side] if roles else None
    if isinstance(weight, Weight) and (side or len(weight.axes) == 2):
        layout = layout_from(weight, dict.fromkeys(range(len(weight.axes)), "o") | roles)
        if layout is not None:
            yield weight, layout
