"""Replacing a model's product with a weight. Training and inference share this."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.sharding import with_automatic_axes
from jaxsparse._products.meshes import by_tokens
from jaxsparse._tracing.products import Product


def obstacle(product: Product) -> str | None:
    """Why an operation is no plain product with the stored weight, if it is not."""
    if not product.weight.intact:
        return "the model changes the weight before it multiplies"
    if not product.is_convolution:
        return None
    options = product.operation.eqn.params
    steps = {*options["window_strides"], *options["lhs_dilation"], product.feature_groups}
    if product.layout.size("w") > 1 or steps != {1} or np.any(options["padding"]):
        return "it is a convolution with a window, strides, padding or groups"
    return None


def types(product: Product) -> list[Any]:
    """The types of the operation's two operands and of its output."""
    eqn = product.operation.eqn
    return [variable.aval for variable in (*eqn.invars, *eqn.outvars)]


def token_count(product: Product) -> int:
    """How many vectors each matrix multiplies."""
    groups = math.prod(product.weight.value.shape[axis] for axis in product.batch_axes)
    return types(product)[-1].size // max(1, groups * product.layout.size("o"))


def matrices(product: Product) -> jax.Array:
    """The weight as the operation has it, as (groups, inputs, outputs)."""
    weight, layout = product.weight, product.layout
    factors = [factor for own in weight.axes for factor in own]
    order = [factor for axis in product.batch_axes for factor in weight.axes[axis]]
    for roles in "iw", "o":
        order += sorted(factor for factor in factors if layout.letters[factor.axis] in roles)
    split = weight.value.reshape([factor.size for factor in factors])
    ordered = split.transpose([factors.index(factor) for factor in order])
    return ordered.reshape(-1, layout.size("iw"), layout.size("o"))


def replaced(
    product: Product,
    operands: Callable[..., tuple[Any, Any]],
    multiply: Callable[..., jax.Array],
    *arrays: Any,
) -> list[jax.Array]:
    """The operation's outputs, with its sharding, from one `multiply` for each group.

    Args:
      product: the operation.
      operands: `operands(product, *arrays)` gives `own`, which has a row for each group, and
        `shared`.
      multiply: `multiply(x, own, shared)` takes (tokens, inputs) to (tokens, outputs).
      *arrays: whatever else is traced. A closure would keep its mesh's explicit axes.
    """

    def each_group(x: jax.Array, own: Any, shared: Any) -> jax.Array:
        if len(x) == 1:
            return multiply(x[0], jax.tree.map(lambda rows: rows[0], own), shared)[None]
        return jax.lax.map(lambda group: multiply(*group, shared), (x, own))

    def run(inputs: list[Any], arrays: Any) -> jax.Array:
        local = dataclasses.replace(product, operation=product.operation._replace(inputs=inputs))
        return local.result(by_tokens(each_group, local.rows(), *operands(local, *arrays)))

    inputs = jax.tree.map(jnp.asarray, product.operation.inputs)
    output = types(product)[-1]
    like = jax.ShapeDtypeStruct(output.shape, output.dtype, sharding=output.sharding)
    return [with_automatic_axes(run, inputs, arrays, like=like)]
