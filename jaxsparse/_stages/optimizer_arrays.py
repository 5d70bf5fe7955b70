"""The arrays in `opt_state` that are no stage's: whose they are, and for which parameter."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from jaxsparse._core.trees import Arrays, PyTree, name_of, unboxed
from jaxsparse._stages.interface import is_stage

MOMENT, UNKNOWN = "moment", "unknown"
# What Optax's own fields hold, where that is no moment that starts from zero.
ACCUMULATOR = "accumulator"  # the dense gradient of the micro-batches so far
RATE = "rate"  # a step size for each weight, which would never recover from zero
DIVISOR = "divisor"  # ACProp divides by it before the new gradient is added
ORIGIN = "origin"  # weights that new weights are computed from
REFERENCE = "reference"  # weights that distances are measured from
EVALUATED = "evaluated"  # weights that those for evaluation are made from
LEFT_ALONE = "left alone"
_ROLES = {
    ("MultiStepsState", "acc_grads"): ACCUMULATOR,
    ("ApplyEvery", "grad_acc"): ACCUMULATOR,
    ("ScaleByRpropState", "step_sizes"): RATE,
    ("COCOBState", "scale"): RATE,
    ("ScaleByBeliefState", "nu"): DIVISOR,
    ("COCOBState", "init_particles"): ORIGIN,
    ("MadgradState", "x0"): ORIGIN,
    ("MechanicState", "x0"): ORIGIN,
    ("SAMState", "cache"): ORIGIN,
    ("ProdigyState", "params0"): REFERENCE,
    ("DoGState", "init_params"): REFERENCE,
    ("DoWGState", "init_params"): REFERENCE,
    ("ScheduleFreeState", "z"): EVALUATED,
    ("GaLoreState", "projector"): LEFT_ALONE,
    ("SnapshotState", "measurements"): LEFT_ALONE,
    ("MonitorState", "measurements"): LEFT_ALONE,
}


class Slot(NamedTuple):
    """One array, or one stage's state, in `opt_state`."""

    path: KeyPath
    value: Any
    parents: tuple[Any, ...]  # the node from which each key of `path` leads on
    name: str | None = None  # the parameter whose path lies within `path`
    depth: int = 0  # where in `path` that begins

    @property
    def owner(self) -> tuple[int, Any]:
        """The depth and the value of the innermost NamedTuple around the parameters' tree."""
        around = list(enumerate(self.parents))[: self.depth]
        return next((each for each in around[::-1] if hasattr(each[1], "_fields")), (0, None))

    @property
    def role(self) -> str:
        """What the array is for. Only Optax's own states say; others are `UNKNOWN`."""
        depth, owner = self.owner
        if not type(owner).__module__.startswith("optax."):
            return UNKNOWN
        field = getattr(self.path[depth], "name", "")
        role = _ROLES.get((type(owner).__name__, field), MOMENT)
        # A wrapper such as `masked` holds whatever state its inner transformation has.
        return UNKNOWN if role == MOMENT and "state" in field else role

    def is_entrywise(self, weights: Mapping[str, Any]) -> bool:
        """Whether it has one number for each entry of its parameter. Adafactor's do not."""
        if self.name not in weights or self.value.shape != weights[str(self.name)].shape:
            return False
        return bool(jnp.issubdtype(self.value.dtype, jnp.floating))


class OptimizerArrays:
    """`opt_state`, as a flat list of slots."""

    def __init__(self, opt_state: PyTree, weights: Arrays) -> None:
        self.structure = jax.tree.structure(opt_state, is_stage)
        self.slots = [_with_name(slot, weights) for slot in _walk(opt_state, (), ())]

    def stages(self) -> Iterator[tuple[int, Any]]:
        """Each stage's state, with its place."""
        return ((i, slot.value) for i, slot in enumerate(self.slots) if is_stage(slot.value))

    def others(self) -> Iterator[tuple[int, Slot]]:
        """Each array that is no stage's, with its place."""
        return ((i, slot) for i, slot in enumerate(self.slots) if hasattr(slot.value, "shape"))

    def chained(self, first: int, second: int) -> bool:
        """Whether two slots lie in two links of one chain, in this order."""
        one, other = self.slots[first], self.slots[second]
        for a, b, parent in zip(one.path, other.path, one.parents):
            if a != b:
                return first < second and is_chain(parent)
        return False

    def is_flattened(self, weights: Arrays) -> bool:
        """Whether some state is one vector over all the parameters, as under `optax.flatten`."""
        total = (sum(weight.size for weight in weights.values()),)
        shapes = [slot.value.shape for _, slot in self.others()]
        return total in shapes and all(weight.shape != total for weight in weights.values())

    def rebuilt(self, values: Mapping[int, Any]) -> PyTree:
        """`opt_state`, with other values in some places."""
        leaves = [values.get(i, slot.value) for i, slot in enumerate(self.slots)]
        return jax.tree.unflatten(self.structure, leaves)


def is_chain(node: Any) -> bool:
    """Whether `node` may be the state of `chain` or `named_chain`. A plain dict has no order."""
    return type(node) in (tuple, list, collections.OrderedDict)


def _walk(node: Any, path: KeyPath, parents: tuple[Any, ...]) -> Iterator[Slot]:
    children = [] if is_stage(node) else jax.tree.leaves_with_path(node, lambda x: x is not node)
    if is_stage(node) or (children and not children[0][0]):
        yield Slot(path, node, parents)
        return
    for keys, child in children:
        yield from _walk(child, (*path, *keys), (*parents, node))


def _with_name(slot: Slot, weights: Arrays) -> Slot:
    """A parameter's path may end the slot's, or be followed by keys, as in {name: {"m": ...}}."""
    if not hasattr(slot.value, "shape"):
        return slot
    path = unboxed(slot.path)
    for end in range(len(path), -1, -1):
        for start in range(end + 1):
            if (name := name_of(path[start:end])) in weights:
                return slot._replace(name=name, depth=start)
    return slot._replace(depth=len(path))
