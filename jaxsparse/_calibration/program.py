"""A model as one flat list of operations, in which each product with a chosen weight is marked."""

import collections
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxsparse._calibration.layers import Layers
from jaxsparse._core.compat import bind
from jaxsparse._core.layouts import Layout
from jaxsparse._core.options import OptionError
from jaxsparse._core.trees import Arrays, PyTree, listing, put
from jaxsparse._tracing.interpreter import Operation, interpret
from jaxsparse._tracing.products import products_in

# (groups, tokens, inputs) @ (groups, inputs, outputs). It is never lowered: whoever runs the
# program supplies the matrices. Its second operand says which layers of a stack they are.
_product = core.Primitive("calibrated_product")
_product.def_abstract_eval(
    lambda rows, _, *, outputs, **__: jax.core.ShapedArray((*rows.shape[:2], outputs), jnp.float32)
)

# Operations through which a change in a product's result passes entry by entry, at its size.
_PASSING = {"add", "reshape", "transpose", "squeeze", "broadcast_in_dim", "convert_element_type"}
_PASSING |= {"copy", "name", "sharding_constraint"}
_PRODUCTS = ("dot_general", "conv_general_dilated")


class Site(NamedTuple):
    """One use of some layers."""

    position: int
    rows: core.Var
    result: Any
    end: core.Var  # the result, once its bias and the residual stream have been added
    readers: list[core.Var]  # the results of the next layers that depend on it


def variables(atoms: Iterable[Any]) -> list[Any]:
    """`atoms`, less the literals."""
    return [atom for atom in atoms if isinstance(atom, core.Var)]


class Program:
    """`model(params, batch)`, for batches of one shape."""

    def __init__(
        self,
        model: Callable[..., Any],
        params: PyTree,
        weights: Arrays,
        batch: PyTree,
        layouts: Mapping[str, Layout],
    ) -> None:
        traced = _trace(model, params, weights, batch, layouts)
        self.eqns = traced.jaxpr.eqns
        self.constants = dict(zip(traced.jaxpr.constvars, traced.consts))
        self.weights = dict(zip(weights, traced.jaxpr.invars))
        self.inputs = traced.jaxpr.invars[len(weights) :]
        self.made_at = {v: i for i, eqn in enumerate(self.eqns) for v in eqn.outvars}
        self.read_at = collections.defaultdict(list)
        self.varying = set(self.inputs)  # what differs between batches, or as layers change
        for position, eqn in enumerate(self.eqns):
            for variable in variables(eqn.invars):
                self.read_at[variable].append(position)
            if eqn.primitive is _product or self.varying.intersection(variables(eqn.invars)):
                self.varying.update(eqn.outvars)

        products = [i for i, eqn in enumerate(self.eqns) if eqn.primitive is _product]
        self.layers_at = {i: self._layers(self.eqns[i], layouts) for i in products}
        self.sites: dict[Layers, list[Site]] = collections.defaultdict(list)
        self.last_read: dict[core.Var, int] = {}
        wanted = []
        for position, layers in self.layers_at.items():
            rows, result = self.eqns[position].invars[0], self.eqns[position].outvars[0]
            site = Site(position, rows, result, self._end(result), self._readers(position))
            self.sites[layers].append(site)
            wanted += [site.end, *site.readers]
        for position in self.needed(wanted):
            self.last_read |= dict.fromkeys(variables(self.eqns[position].invars), position)

    def needed(self, wanted: Iterable[Any], known: Container[core.Var] = ()) -> list[int]:
        """The positions of the operations that lead from what is `known` to what is `wanted`."""
        positions, waiting = set(), variables(wanted)
        while waiting:
            variable = waiting.pop()
            position = self.made_at.get(variable)
            if position is not None and position not in positions and variable not in known:
                positions.add(position)
                waiting += variables(self.eqns[position].invars)
        return sorted(positions)

    def run(
        self,
        positions: Iterable[int],
        values: Mapping[core.Var, Any],
        product: Callable[[int, jax.Array], jax.Array] | None = None,
    ) -> dict[core.Var, Any]:
        """`values`, and those that the operations make. `product(position, rows)` multiplies."""
        values = dict(values)
        for position in positions:
            eqn = self.eqns[position]
            inputs = [v.val if isinstance(v, core.Literal) else values[v] for v in eqn.invars]
            if product and eqn.primitive is _product:
                values[eqn.outvars[0]] = product(position, inputs[0])
            else:
                values.update(zip(eqn.outvars, bind(eqn, inputs)))
        return values

    def _layers(self, eqn: core.JaxprEqn, layouts: Mapping[str, Layout]) -> Layers:
        name, indices = eqn.params["name"], eqn.invars[1]
        if isinstance(indices, core.Literal):
            found = indices.val
        else:
            positions = self.needed([indices])
            sources = {indices}.union(*(variables(self.eqns[i].invars) for i in positions))
            if sources & {*self.varying, *self.weights.values()}:
                raise unreachable([name])
            found = self.run(positions, self.constants)[indices]
        return Layers(name, layouts[name], tuple(np.asarray(found).tolist()), eqn.params["groups"])

    def _end(self, variable: Any) -> core.Var:
        while len(self.read_at[variable]) == 1:
            eqn = self.eqns[self.read_at[variable][0]]
            if eqn.primitive.name not in _PASSING:
                break
            before, after = variable.aval, eqn.outvars[0].aval
            if after.size != before.size or not jnp.issubdtype(after.dtype, jnp.floating):
                break
            variable = eqn.outvars[0]
        return variable

    def _readers(self, start: int) -> list[core.Var]:
        """The layers that a result reaches, until one of them reads another.

        For the last layer it is the next product of any kind, or the input of one that is as
        wide and costly as a vocabulary head.
        """
        reached = set(self.eqns[start].outvars)
        beyond: set[core.Var] = set()
        readers: list[core.Var] = []
        last_resort: list[core.Var] = []
        for position in range(start + 1, len(self.eqns)):
            eqn = self.eqns[position]
            inputs = variables(eqn.invars)
            if beyond.intersection(inputs):
                if eqn.primitive is _product:
                    break
                beyond.update(eqn.outvars)
            elif touched := [variable for variable in inputs if variable in reached]:
                if eqn.primitive is _product:
                    readers += eqn.outvars
                    beyond.update(eqn.outvars)
                else:
                    reached.update(eqn.outvars)
                if eqn.primitive.name in _PRODUCTS and not last_resort:
                    is_wide = eqn.outvars[0].aval.size > 8 * touched[0].aval.size
                    last_resort = touched if is_wide else list(eqn.outvars)
        return readers or last_resort


def unreachable(names: Collection[str]) -> OptionError:
    """The error for weights whose inputs cannot be found."""
    return OptionError(
        "model",
        f"does not multiply by {listing(names)} in a way that calibration can follow. A weight "
        "must reach a matrix product or a convolution with its values as stored, outside cond and "
        "while_loop, and the data must not pick its layer. Leave these out with param_filter, and "
        "give them a call of their own, without model and data.",
    )


def _trace(
    model: Callable[..., Any],
    params: PyTree,
    weights: Arrays,
    batch: PyTree,
    layouts: Mapping[str, Layout],
) -> Any:
    """The flat program, as a function of `weights` and of the arrays in `batch`."""

    def mark(operation: Operation) -> list[Any] | None:
        if operation.name in ("cond", "while"):  # their bodies cannot be run a part at a time
            return operation.run()
        for product in products_in(operation):
            layout = layouts[product.weight.name]
            if product.weight.intact and product.layout.letters == layout.letters:
                groups = product.feature_groups
                result = _product.bind(
                    product.rows(),
                    product.layers(),
                    name=product.weight.name,
                    groups=groups,
                    outputs=layout.size("o") // groups,
                )
                return [product.result(result)]
        return None

    leaves, structure = jax.tree.flatten(batch)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]

    def flat(values: list[Any], inputs: list[Any]) -> None:
        given = dict(zip(places, inputs))
        batch = jax.tree.unflatten(structure, [given.get(i, leaf) for i, leaf in enumerate(leaves)])
        interpret(model, mark, layouts, flatten=True)(
            put(params, dict(zip(weights, values))), batch
        )

    return jax.make_jaxpr(flat)(list(weights.values()), [leaves[i] for i in places])
