"""Running a model's dense layers on `jax.experimental.sparse` arrays."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxsparse._core import options as _options
from jaxsparse._core.compat import bind
from jaxsparse._core.filters import FilterSpec, parse_filter, select
from jaxsparse._core.layout_options import parse_layout
from jaxsparse._core.options import OptionError
from jaxsparse._core.trees import PyTree, arrays, listing, named, put
from jaxsparse._products.slabs import Slabs, bcsr, slabs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseKernel:
    """A weight matrix from `to_sparse`."""

    matrix: Any  # a BCSR array of shape (outputs, inputs), in float32 at least
    slabs: Slabs  # the same entries
    axis: int = dataclasses.field(metadata={"static": True})  # the input axis of the original
    precision: Any = dataclasses.field(metadata={"static": True})  # the original's dtype

    def todense(self) -> jax.Array:
        """The original weight."""
        return jnp.moveaxis(self.matrix.todense(), 1, self.axis).astype(self.precision)


def to_sparse(
    params: PyTree,
    param_filter: FilterSpec = None,
    *,
    min_sparsity: float = 0.8,
    axis: int | None = None,
) -> PyTree:
    """Converts pruned weight matrices to `jax.experimental.sparse` arrays, for `run_sparse`.

    Args:
      params: the weights. Call this outside `jit`.
      param_filter: as for `static`. Only two-dimensional weights are converted.
      min_sparsity: a matrix with fewer zeros stays dense, which is faster.
      axis: as for `static`.

    Returns:
      `params`, where each converted weight is a node whose `matrix` is a BCSR array of shape
      (outputs, inputs).

    Example:
      >>> int(to_sparse({"kernel": jnp.eye(10)})["kernel"].matrix.nse)
      10
    """
    weights, least = arrays(params), _options.fraction("min_sparsity", min_sparsity)
    names = select(parse_filter(param_filter), weights)
    kernels, most = {}, 0.0
    for name in (name for name in names if weights[name].ndim == 2):
        inputs = parse_layout(axis=axis).resolve([name], weights)[name].inputs
        dense = np.moveaxis(np.asarray(weights[name]), inputs, 1)
        sparsity = 1 - np.count_nonzero(dense) / dense.size
        most = max(most, sparsity)
        if round(sparsity, 3) >= least:
            wide = np.ascontiguousarray(dense, jnp.promote_types(dense.dtype, "float32"))
            kernels[name] = SparseKernel(bcsr(wide), slabs(wide), inputs, dense.dtype)
    if not kernels:
        raise OptionError(
            "min_sparsity",
            f"no two-dimensional weight reaches {least:g}; the sparsest has {most:.3g}. Prune "
            "first, or lower min_sparsity. Convolutions are never converted.",
        )
    return put(params, kernels)


def run_sparse(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets an unchanged model run on the result of `to_sparse`.

    A matrix product with a converted weight becomes a sparse product. Any other use of that
    weight gets it dense, so the result is the same within rounding.

    Args:
      function: `function(params, *args, **kwargs)`, such as a Flax model's `apply`.

    Returns:
      A function with the same arguments. Put `jax.jit` around it.

    Example:
      >>> forward = jax.jit(run_sparse(lambda params, x: x @ params["kernel"]))
      >>> forward(to_sparse({"kernel": 2 * jnp.eye(5)}), jnp.ones((1, 5))).tolist()
      [[2.0, 2.0, 2.0, 2.0, 2.0]]
    """

    @functools.wraps(function)
    def forward(params: PyTree, *args: Any, **kwargs: Any) -> Any:
        kernels = {n: leaf for n, leaf in named(params, _is_kernel).items() if _is_kernel(leaf)}
        traced, result = jax.make_jaxpr(
            lambda dense: function(
                put(params, dict(zip(kernels, dense)), _is_kernel), *args, **kwargs
            ),
            return_shape=True,
        )([jax.eval_shape(SparseKernel.todense, kernel) for kernel in kernels.values()])
        used: set[str] = set()
        outputs = _evaluate(traced, list(kernels.values()), used)
        if kernels and "dot_general" not in used:
            warnings.warn(
                f"run_sparse found no matrix product with {listing(kernels)} outside scan, cond "
                "and remat, so nothing runs sparse. The dense weights will be faster.",
                stacklevel=2,
            )
        return jax.tree.unflatten(jax.tree.structure(result), map(_dense, outputs))

    return forward


def _is_kernel(node: Any) -> bool:
    return isinstance(node, SparseKernel)


def _dense(value: Any) -> Any:
    return value.todense() if _is_kernel(value) else value


def densified(params: PyTree) -> PyTree:
    """The inverse of `to_sparse`."""
    return jax.tree.map(_dense, params, is_leaf=_is_kernel)


def _evaluate(traced: Any, arguments: Sequence[Any], used: set[str]) -> list[Any]:
    """Runs a traced function. `used` collects the operations that took a kernel as it is."""
    jaxpr = traced.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *arguments]))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [v.val if isinstance(v, core.Literal) else values[v] for v in variables]

    for eqn in jaxpr.eqns:
        inputs = read(eqn.invars)
        outputs = _with_kernel(eqn, inputs, used) if any(map(_is_kernel, inputs)) else None
        if outputs is None:
            outputs = bind(eqn, [_dense(value) for value in inputs])
        else:
            used.add(eqn.primitive.name)
        values.update(zip(eqn.outvars, outputs))
    return read(jaxpr.outvars)


def _with_kernel(eqn: Any, inputs: list[Any], used: set[str]) -> list[Any] | None:
    """The results of an operation on a sparse kernel, or None if it needs the dense one."""
    name = eqn.primitive.name
    if name == "jit":
        return _evaluate(eqn.params["jaxpr"], inputs, used)
    if name == "transpose":
        return [
            dataclasses.replace(inputs[0], axis=eqn.params["permutation"].index(inputs[0].axis))
        ]
    if name == "convert_element_type" and jnp.issubdtype(eqn.params["new_dtype"], jnp.floating):
        return [dataclasses.replace(inputs[0], precision=eqn.params["new_dtype"])]
    if name != "dot_general":
        return None
    contracted, batched = eqn.params["dimension_numbers"]
    side = int(_is_kernel(inputs[1]))
    kernel, x = inputs[side], _dense(inputs[1 - side])
    if batched[0] or tuple(contracted[side]) != (kernel.axis,) or jnp.iscomplexobj(x):
        return None
    x = jnp.moveaxis(x, contracted[1 - side][0], -1)
    wide = jnp.promote_types(x.dtype, kernel.matrix.dtype)
    y = kernel.slabs.times(x.reshape(-1, x.shape[-1]).astype(wide))
    y = y.reshape(*x.shape[:-1], y.shape[-1]).astype(eqn.outvars[0].aval.dtype)
    return [y if side else jnp.moveaxis(y, -1, 0)]
