"""`layouts`: each weight's layout, read from the operation that uses it."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._core.layout_options import ProgramLayouts
from jaxsparse._core.layouts import Layout
from jaxsparse._core.trees import PyTree, arrays
from jaxsparse._tracing.interpreter import Handler, Operation, interpret
from jaxsparse._tracing.products import layout_from, products_in
from jaxsparse._tracing.weight import Weight


def layouts(function: Callable[..., Any], params: PyTree, *args: Any) -> dict[str, str]:
    """Reads the layout of each weight from the model's own program, with shapes alone.

    It follows a weight through casts, transposes, reshapes, slices, scalings, `jit`, `scan`,
    `remat`, `cond` and custom derivatives, to the product, convolution or look-up that uses it.

    Args:
      function: `function(params, *args)`, such as a Flax model's `apply`, or a loss.
      params: the weights, or their `jax.ShapeDtypeStruct`s.
      *args: the function's other arguments, or their shapes.

    Returns:
      `{name: letters}` for the option `layout`, with one letter for each axis: `i` input,
      `o` output, `s` a stack of layers, `w` a convolution's window, `e` rows that are looked up.
      A weight that is used in two ways has the layout of its look-up, or else of its first use.

    Example:
      >>> params = {"up": jnp.ones((8, 4)), "down": jnp.ones((8, 2)), "b": jnp.ones(2)}
      >>> layouts(lambda p, x: (p["up"] @ x) @ p["down"] + p["b"], params, jnp.ones(4))
      {'down': 'io', 'up': 'oi'}
    """
    found: dict[str, str] = {}

    def record(operation: Operation) -> list[Any] | None:
        for weight, layout in _uses(operation):
            if weight.name and (weight.name not in found or "e" in layout.letters):
                found[weight.name] = layout.letters
        return _merged(operation)

    run_on_shapes(function, record, params, *args)
    return ProgramLayouts(sorted(found.items()))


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
    for product in products_in(operation):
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


def _merged(operation: Operation) -> list[Any] | None:
    """Follows a weight into its sum with a product of other weights, as LoRA makes."""
    if not operation.inputs or not all(isinstance(x, Weight) for x in operation.inputs):
        return None
    if operation.name == "dot_general":
        return [Weight.stored("", output) for output in operation.run()]
    named = [weight for weight in operation.inputs if weight.name]
    if operation.name == "add" and len(named) == 1:
        return [named[0].changed(output) for output in operation.run()]
    return None
