"""Telling from its program whether an optimizer gives the same result on packed weights."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxsparse._core.compat import inner_jaxprs
from jaxsparse._core.dataflow import downstream
from jaxsparse._core.options import OptionError
from jaxsparse._core.trees import Arrays, PyTree, arrays, put
from jaxsparse._stages.optimizer_arrays import (
    ACCUMULATOR,
    DIVISOR,
    LEFT_ALONE,
    RATE,
    UNKNOWN,
    OptimizerArrays,
)

PLAIN = "Use optax.chain(sparsifier, optimizer)."
_MIXING = ("dot_", "random_", "cum", "sort", "iota", "rev")
_SHAPING = ("broadcast_in_dim", "reshape", "squeeze", "reshard", "jit")


def check_optimizer(optimizer: Any, params: PyTree, packed: Arrays, changing: bool) -> None:
    """Refuses an optimizer whose arithmetic depends on where the entries are, or how many."""
    weights = arrays(params)
    state = OptimizerArrays(jax.eval_shape(lambda: optimizer.init(put(params, packed))), weights)
    own = [slot for _, slot in state.others() if slot.name in packed and slot.value.size > 1]
    roles = {slot.role for slot in own}

    def operations(weights: Arrays) -> list[tuple[Any, ...]]:
        return list(_operations(_first_step(optimizer, params, weights)))

    if any(state.stages()):
        problem = "has jaxsparse in it, which belongs ahead of compact in the chain"
    elif changing and state.is_flattened(weights | packed):
        problem = "flattens its state"
    elif changing and roles & {ACCUMULATOR, RATE, DIVISOR, LEFT_ALONE}:
        problem = "keeps state for pruned weights, as Rprop, ACProp and MultiSteps do"
    elif changing and UNKNOWN in roles and not _starts_from_zeros(optimizer, params, packed):
        problem = "has state that does not start from zero, and so keeps it for pruned weights"
    elif changing and (
        unnamed_state(state, packed) or not all(s.is_entrywise(packed) for s in own)
    ):
        problem = "has state that is not laid out like the parameters"
    elif (dense := operations(weights)) != operations(weights | packed) or ("mixes",) in dense:
        problem = "does not treat each entry alone (Muon, Adafactor and added noise do not)"
    else:
        return
    raise OptionError("optimizer", f"{problem}, so compact cannot match the plain chain. {PLAIN}")


def unnamed_state(state: OptimizerArrays, masked: Arrays) -> list[int]:
    """The places of arrays that have the shape of a masked matrix, but no parameter's name."""
    shapes = {weight.shape for weight in masked.values() if weight.ndim > 1}
    return [i for i, slot in state.others() if slot.name is None and slot.value.shape in shapes]


def sums_over_weights(optimizer: Any, params: PyTree, weights: Arrays) -> bool:
    """Whether the optimizer reduces over the weights themselves, as LAMB does for their norm."""
    jaxpr: Any = _first_step(optimizer, params, weights)
    reached = downstream(jaxpr, jaxpr.invars[: len(weights)])
    for eqn in jaxpr.eqns:
        sizes = [
            v.aval.size for v in eqn.invars if not isinstance(v, core.Literal) and v in reached
        ]
        if any(v.aval.size < max(sizes, default=0) for v in eqn.outvars):
            return True
    return False


def _first_step(optimizer: Any, params: PyTree, weights: Arrays) -> core.Jaxpr:
    """The program of `init` and one `update`, from the weights and then the gradients."""

    def step(weights: Arrays, grads: Arrays, **extra: Any) -> Any:
        tree = put(params, weights)
        return optimizer.update(put(params, grads), optimizer.init(tree), tree, **extra)

    shapes = {name: jax.ShapeDtypeStruct(w.shape, w.dtype) for name, w in weights.items()}
    for extra in {}, {"value": jnp.float32(1)}:
        try:
            return jax.make_jaxpr(step)(shapes, shapes, **extra).jaxpr
        except (TypeError, ValueError) as error:
            failure = error
    problem = "needs more than gradients and the loss, which would not fit packed weights"
    raise OptionError("optimizer", f"{problem}. {PLAIN}") from failure


def _starts_from_zeros(optimizer: Any, params: PyTree, packed: Arrays) -> bool:
    with jax.ensure_compile_time_eval():
        small = {name: jnp.ones((1,) * w.ndim, w.dtype) for name, w in arrays(params).items()}
        state = OptimizerArrays(optimizer.init(put(params, small)), small)
    own = [slot for _, slot in state.others() if slot.name in packed and slot.role == UNKNOWN]
    return not any(np.asarray(slot.value).any() for slot in own if slot.is_entrywise(small))


def _operations(jaxpr: core.Jaxpr) -> Iterator[tuple[Any, ...]]:
    """Each operation with its constants, or a mark for one that mixes entries."""
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        shapes = {getattr(v.aval, "shape", ()) for v in (*eqn.invars, *eqn.outvars)}
        if name.startswith(_MIXING) or (name.startswith("reduce_") and () not in shapes):
            if any(math.prod(shape) > 1 for shape in shapes):
                yield ("mixes",)
        elif name not in _SHAPING:
            yield (name, *(str(v.val) for v in eqn.invars if isinstance(v, core.Literal)))
        for part in inner_jaxprs(eqn):
            yield from _operations(part)
