"""Running an unchanged model on weights that are stored sparse."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core import options as _options
from jaxsparse._core.filters import FilterSpec, parse_filter, select
from jaxsparse._core.layout_guess import SIDES
from jaxsparse._core.layout_options import LayoutSpec, parse_layout, require_clear
from jaxsparse._core.layouts import Layout
from jaxsparse._core.options import OptionError
from jaxsparse._core.trees import PyTree, arrays, listing, named, put
from jaxsparse._products import lists as _lists
from jaxsparse._products.choice import DTYPES
from jaxsparse._products.cpu import backend as cpu
from jaxsparse._tracing.interpreter import Operation, interpret
from jaxsparse._tracing.products import Product, products_in
from jaxsparse._training import operations


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseKernel:
    """A weight from `to_sparse`."""

    lists: _lists.Lists  # by output, in float32 at least
    layout: Layout = dataclasses.field(metadata={"static": True})
    dtype: Any = dataclasses.field(metadata={"static": True})  # the original's

    @property
    def _shape(self) -> tuple[int, int, int]:
        return self.layout.size("s"), self.layout.size("o"), self.layout.size("iew")

    @property
    def matrix(self) -> Any:
        """A BCSR array of shape (outputs, inputs). The layers of a stack follow each other."""
        from jax.experimental import sparse

        layers, outputs, inputs = self._shape
        layer, row, column = _lists.coordinates(self.lists)
        rows = layer * outputs + row
        order = jnp.argsort(rows, stable=True)
        starts = jnp.searchsorted(rows[order], jnp.arange(layers * outputs + 1))
        parts = self.lists.values[order], column[order].astype(jnp.int32), starts
        return sparse.BCSR(parts, shape=(layers * outputs, inputs))

    def todense(self) -> jax.Array:
        """The original weight."""
        matrices = _lists.to_dense(self.lists, self._shape)
        return self.layout.from_matrices(matrices.mT).astype(self.dtype)


def to_sparse(
    params: PyTree,
    param_filter: FilterSpec = None,
    *,
    min_sparsity: float = 0.8,
    layout: LayoutSpec = None,
    axis: int | None = None,
) -> PyTree:
    """Stores pruned weights in about 6 bytes for each kept entry, for `run_sparse`.

    Args:
      params: the weights. Call this outside `jit`.
      param_filter: as for `sparsify`. A convolution with a window is never converted.
      min_sparsity: a weight with fewer zeros stays dense.
      layout: as for `sparsify`.
      axis: as for `sparsify`.

    Returns:
      `params`, where each converted weight is a node whose `matrix` is a BCSR array of shape
      (outputs, inputs).

    Example:
      >>> int(to_sparse({"kernel": jnp.eye(10)})["kernel"].matrix.nse)
      10
    """
    weights, least = arrays(params), _options.fraction("min_sparsity", min_sparsity)
    options = parse_layout(layout, axis)
    names = select(parse_filter(param_filter), weights, options)
    layouts = options.resolve([name for name in names if weights[name].ndim > 1], weights)
    options.check(layouts, weights)
    kernels, most = {}, 0.0
    for name, own in layouts.items():
        dense = np.asarray(weights[name])
        if own.size("w") > 1 or not dense.size:
            continue
        sparsity = 1 - np.count_nonzero(dense) / dense.size
        most = max(most, sparsity)
        if round(sparsity, 3) >= least:
            wide = own.to_matrices(dense).mT.astype(jnp.promote_types(dense.dtype, "float32"))
            kernels[name] = SparseKernel(_lists.from_dense(wide), own, dense.dtype)
    if not kernels:
        raise OptionError(
            "min_sparsity",
            f"no weight matrix reaches {least:g}; the sparsest has {most:.3g}. Prune first, or "
            "lower min_sparsity. Convolutions with a window are never converted.",
        )
    require_clear({name: layouts[name] for name in kernels}, [SIDES])
    return put(params, kernels)


def run_sparse(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets an unchanged model run on the result of `to_sparse`.

    On a CPU with the extra `cpu`, a product with a converted weight skips the zeros. Any other
    use of that weight gets it dense, so the result is the same within rounding.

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
        obstacles = dict.fromkeys(kernels, "no matrix product takes them")

        def handler(operation: Operation) -> list[jax.Array] | None:
            for product in products_in(operation):
                name = product.weight.name
                if (obstacle := _obstacle(product, kernels[name])) is None:
                    obstacles.pop(name, None)
                    return _multiply(product, kernels[name])
                if name in obstacles:
                    obstacles[name] = obstacle
            return None

        # The compiler drops each dense copy that nothing reads.
        result = interpret(function, handler, kernels)(densified(params), *args, **kwargs)
        for obstacle in dict.fromkeys(obstacles.values()):
            names = [name for name in obstacles if obstacles[name] == obstacle]
            warnings.warn(
                f"run_sparse makes {listing(names)} dense on every call, which is slower than "
                f"leaving them out of to_sparse: {obstacle}.",
                stacklevel=2,
            )
        return result

    return forward


def _is_kernel(node: Any) -> bool:
    return isinstance(node, SparseKernel)


def densified(params: PyTree) -> PyTree:
    """The inverse of `to_sparse`."""
    return jax.tree.map(lambda x: x.todense() if _is_kernel(x) else x, params, is_leaf=_is_kernel)


def _obstacle(product: Product, kernel: SparseKernel) -> str | None:
    def roles(layout: Layout) -> list[str]:
        letters = layout.letters.replace("w", "i").replace("e", "i")
        return [letter for letter, size in zip(letters, layout.shape) if size > 1]

    if roles(product.layout) != roles(kernel.layout):
        return (
            "the model reads their axes in another way than to_sparse did. Give to_sparse "
            "layout=jaxsparse.layouts(function, params, *args)"
        )
    if any(kind.dtype not in DTYPES for kind in operations.types(product)):
        return "sparse products take float32, bfloat16 and float16"
    if jax.default_backend() != "cpu":
        return "it has sparse products on a CPU alone"
    return operations.obstacle(product) or cpu.missing()


def _multiply(product: Product, kernel: SparseKernel) -> list[jax.Array]:
    def operands(product: Product, lists: _lists.Lists) -> tuple[Any, Any]:
        values = lists.values
        for dtype in (*product.weight.casts, jnp.float32):
            values = values.astype(dtype)
        return lists.starts[product.layers()], (lists.places, values)

    def one(x: jax.Array, starts: jax.Array, entries: tuple[jax.Array, jax.Array]) -> jax.Array:
        outputs = kernel.layout.size("o")
        return cpu.times_listed(outputs, x.astype(jnp.float32), _lists.Lists(starts, *entries))

    if not operations.token_count(product):
        return product.operation.run()
    return operations.replaced(product, operands, one, kernel.lists)
