"""`flops`: the cost of a model's products and convolutions, with and without its zeros."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from jaxsparse._core.compat import inner_jaxprs
from jaxsparse._core.trees import PyTree, arrays
from jaxsparse._tools.inference import densified
from jaxsparse._tools.table import MERGED, Cells, Content, Table, grouped
from jaxsparse._tools.values import is_nonzero, on_host
from jaxsparse._tracing.interpreter import CALLS, CUSTOM_DERIVATIVES, Operation
from jaxsparse._tracing.layouts import run_on_shapes
from jaxsparse._tracing.weight import Weight, dense

_PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
_NO_WEIGHT = "(other products)"

Use = tuple[str, float]  # a parameter's name, and the share of its entries that are not zero


class Row(NamedTuple):
    """The FLOPs of all the products with one parameter."""

    name: str
    shape: tuple[int, ...] | None  # None for the products that have no weight, as in attention
    dense: int
    sparse: int


class Flops(Table):
    """The result of `flops`."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = list(rows)
        self.dense = sum(row.dense for row in rows)
        self.sparse = sum(row.sparse for row in rows)

    def _content(self, fold: bool) -> Content:
        def cells(name: str, shape: Any, rows: list[Row]) -> Cells:
            dense, sparse = sum(row.dense for row in rows), sum(row.sparse for row in rows)
            shares = sparse / max(dense, 1), sparse / max(self.sparse, 1)
            figures = [f"{dense:,}", f"{sparse:,}", *(f"{share:.1%}" for share in shares)]
            return name, str(shape or ""), *figures

        groups = grouped(self.rows, fold, lambda row: row.shape)
        return Content(
            header=("parameter", "shape", "dense FLOPs", "sparse FLOPs", "of dense", "of total"),
            text_columns=2,
            body=[cells(name, rows[0].shape, rows) for name, rows in groups],
            totals=[cells("total", None, self.rows)],
            notes=[MERGED] if len(groups) < len(self.rows) else [],
        )


def flops(function: Callable[..., Any], params: PyTree, *args: Any, **kwargs: Any) -> Flops:
    """Counts the FLOPs of one call, from the model's own program, without running it.

    Matrix products and convolutions count, as in the papers on sparse training. A multiply-add
    is 2, and one with a parameter's zero is free. A `scan` counts each of its steps, and a `cond`
    its costliest branch.

    Args:
      function: `function(params, *args)`, such as a Flax model's `apply`.
      params: the weights.
      *args: the function's other arguments, or their `jax.ShapeDtypeStruct`s.
      **kwargs: its keyword arguments, which are passed as they are.

    Returns:
      A table like `report`'s. It has the totals `dense` and `sparse`, and `rows`.

    Example:
      >>> import jax.numpy as jnp
      >>> cost = flops(lambda p, x: x @ p["kernel"], {"kernel": jnp.eye(10)}, jnp.ones((3, 10)))
      >>> cost.dense, cost.sparse
      (600, 60)
    """
    if not callable(function):
        raise ValueError(
            f"function: got a {type(function).__name__}. The model's function comes first, as in "
            "flops(model.apply, params, x)."
        )
    params = densified(params)
    weights = arrays(params)
    marks: dict[str, Use] = {}

    @functools.cache
    def density(name: str, layer: tuple[int | None, ...]) -> float:
        if isinstance(weights[name], jax.ShapeDtypeStruct):
            return 1.0
        index = tuple(slice(None) if place is None else place for place in layer)
        alive = is_nonzero(on_host(weights[name])[index])
        return np.count_nonzero(alive) / max(alive.size, 1)

    def mark_weights(operation: Operation) -> list[Any] | None:
        """Labels each product's weights, so that they can be told in the traced program."""
        if operation.name not in _PRODUCTS:
            return None
        inputs = list(operation.inputs)
        for i, weight in enumerate(inputs):
            if isinstance(weight, Weight):
                mark = f"jaxsparse weight {len(marks)}"
                marks[mark] = weight.name, density(weight.name, _layer(weight))
                inputs[i] = checkpoint_name(dense(weight), mark)
        return operation._replace(inputs=inputs).run()

    program = run_on_shapes(functools.partial(function, **kwargs), mark_weights, params, *args)
    totals: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2, object))
    for (name, kept), count in _count(program.jaxpr, marks).items():
        totals[name] += [count, round(count * kept)]
    names = [name for name in weights if name in totals]
    rows = [Row(name, weights[name].shape, *totals[name]) for name in names]
    if _NO_WEIGHT in totals:
        rows.append(Row(_NO_WEIGHT, None, *totals[_NO_WEIGHT]))
    return Flops(rows)


def _layer(weight: Weight) -> tuple[int | None, ...]:
    """The known place of a stack's layer along each axis. Over a scan, each has its turn."""
    places: list[int | None] = [None] * len(weight.shape)
    for factor, index in zip(weight.picked, weight.indices):
        if weight.intact and isinstance(index, int) and factor.size == weight.shape[factor.axis]:
            places[factor.axis] = index
    return tuple(places)


def _count(program: core.Jaxpr, marks: dict[str, Use]) -> collections.Counter[Use]:
    """The dense FLOPs of a program, by the weight that each product uses."""
    counts: collections.Counter[Use] = collections.Counter()
    marked = {}
    for eqn in program.eqns:
        name = eqn.primitive.name
        if name == "name" and eqn.params["name"] in marks:
            marked[id(eqn.outvars[0])] = marks[eqn.params["name"]]
        elif name in _PRODUCTS:
            uses = [marked[id(operand)] for operand in eqn.invars if id(operand) in marked]
            sparsest = min(uses, key=lambda use: use[1], default=(_NO_WEIGHT, 1.0))
            counts[sparsest] += 2 * _multiply_adds(eqn)
        elif any(inner := [_count(body, marks) for body in inner_jaxprs(eqn)]):
            if name not in ("scan", "cond", *CALLS, *CUSTOM_DERIVATIVES):
                raise ValueError(
                    f"function: has products inside {name}, and its program does not show how "
                    "often they run. Use scan or a fori_loop with fixed bounds, or count the "
                    "inner function alone."
                )
            repeats = eqn.params["length"] if name == "scan" else 1
            for use, count in max(inner, key=collections.Counter.total).items():
                counts[use] += repeats * count
    return counts


def _multiply_adds(eqn: Any) -> int:
    left, right = (operand.aval.shape for operand in eqn.invars[:2])
    if eqn.primitive.name == "conv_general_dilated":
        outputs, *_ = eqn.params["dimension_numbers"].rhs_spec
        taps = math.prod(size for axis, size in enumerate(right) if axis != outputs)
        # A transposed convolution spreads its input out, and the gaps cost nothing.
        return eqn.outvars[0].aval.size * taps // math.prod(eqn.params["lhs_dilation"])
    if ragged := eqn.params.get("ragged_dot_dimension_numbers"):
        numbers, groups = ragged.dot_dimension_numbers, ragged.rhs_group_dimensions
    else:
        numbers, groups = eqn.params["dimension_numbers"], ()
    (_, contracted), (_, batch) = numbers
    free = [size for axis, size in enumerate(right) if axis not in (*contracted, *batch, *groups)]
    return math.prod(left) * math.prod(free)
