"""Telling from its program whether an optimizer gives the same result on packed weights."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxsparse._core.compat import inner_jaxprs
from jaxsparse._core.options import OptionError
from jaxsparse._core.trees import Arrays, PyTree, arrays, put
from jaxsparse._stages.opt_state import NOT_MOMENTS, Survey, is_state

PLAIN = "Use optax.chain(sparsifier, optimizer)."


def _operations(jaxpr: core.Jaxpr) -> Iterator[tuple[Any, ...]]:
    """Each operation with its constants, or a refusal of one that mixes entries."""
    for eqn in jaxpr.eqns:
        name, inner = eqn.primitive.name, inner_jaxprs(eqn)
        shapes = {getattr(v.aval, "shape", ()) for v in (*eqn.invars, *eqn.outvars)}
        if name.startswith(("dot_", "random_", "cum", "sort", "iota", "rev")) or (
            name.startswith("reduce_") and () not in shapes
        ):
            if any(math.prod(shape) > 1 for shape in shapes):
                yield ("mixes",)
        elif name not in ("broadcast_in_dim", "reshape", "squeeze", "reshard", "jit"):
            yield (name, *(str(v.val) for v in eqn.invars if isinstance(v, core.Literal)))
        for part in inner:
            yield from _operations(part)


def check_optimizer(optimizer: Any, params: PyTree, packed: Arrays, changing: bool) -> None:
    """Refuses an optimizer whose arithmetic depends on where the entries are, or how many."""

    def describe(weights: Arrays) -> list[tuple[Any, ...]]:
        def step(weights: Arrays) -> Any:
            tree = put(params, weights)
            return optimizer.update(tree, optimizer.init(tree), tree, value=jnp.float32(1))

        shapes = {n: jax.ShapeDtypeStruct(w.shape, w.dtype) for n, w in weights.items()}
        return list(_operations(jax.make_jaxpr(step)(shapes).jaxpr))

    weights = arrays(params)
    survey = Survey(jax.eval_shape(lambda: optimizer.init(put(params, packed))), weights)
    if any(map(is_state, survey.nodes)):
        problem = "has jaxsparse in it, which belongs ahead of compact in the chain"
    elif changing and survey.is_flattened(weights | packed):
        problem = "flattens its state"
    elif changing and any(survey.field(i) in NOT_MOMENTS for i in survey.mirrors):
        problem = "keeps state for pruned weights, as Rprop and MultiSteps do"
    elif (dense := describe(weights)) != describe(weights | packed) or ("mixes",) in dense:
        problem = "does not treat each entry alone (Muon, Adafactor and added noise do not)"
    else:
        return
    raise OptionError("optimizer", f"{problem}, so compact cannot match the plain chain. {PLAIN}")
