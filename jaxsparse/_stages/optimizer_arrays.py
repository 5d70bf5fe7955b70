"""Finding jaxsparse's states, and the optimizer's copies of the parameters, in `opt_state`."""

from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxsparse._core.trees import Arrays, PyTree, arrays, listing, name_of
from jaxsparse._numerics.packing import unpack
from jaxsparse._stages.states import (
    CompactState,
    CompressionState,
    SelectiveGradState,
    SparsityState,
    State,
    read_settings,
)

# Fields that are shaped like the parameters, but are no moments. `MultiSteps.acc_grads` holds the
# dense gradient that RigL needs, and Rprop and COCOB never recover from a zero.
NOT_MOMENTS = ("acc_grads", "step_sizes", "scale", "projector")
# Schedule-free's second copy of the weights, which its evaluation weights are made from.
WEIGHT_COPIES = ("z",)


def is_state(node: Any) -> bool:
    """Whether `node` is the state of a jaxsparse transformation."""
    return isinstance(node, State)


class Survey:
    """`opt_state` as a flat list of jaxsparse states, mirrors of the parameters, and the rest."""

    def __init__(self, opt_state: PyTree, names: Collection[str] = ()) -> None:
        def is_mirror(node: Any) -> bool:
            leaves = jax.tree.leaves_with_path(node, is_state)
            return bool(leaves) and all(name_of(p) in names and not is_state(x) for p, x in leaves)

        found, self.structure = jax.tree.flatten_with_path(
            opt_state, lambda node: is_state(node) or (bool(names) and is_mirror(node))
        )
        self.paths, self.nodes = [path for path, _ in found], [node for _, node in found]
        self.mirrors = [i for i, n in enumerate(self.nodes) if not is_state(n) and is_mirror(n)]

    def field(self, i: int) -> str:
        """The name of the field that holds node `i`."""
        return getattr(self.paths[i][-1], "name", "") if self.paths[i] else ""

    def copies(self, i: int, weights: Arrays) -> Arrays:
        """The leaves of mirror `i` that have their parameter's shape. Adafactor's do not."""
        return {
            name: leaf
            for name, leaf in arrays(self.nodes[i]).items()
            if leaf.shape == weights[name].shape and jnp.issubdtype(leaf.dtype, jnp.floating)
        }

    def is_flattened(self, weights: Arrays) -> bool:
        """Whether some state is one vector over all the parameters, as under `optax.flatten`."""
        total = sum(weight.size for weight in weights.values())
        shapes = [getattr(node, "shape", None) for node in self.nodes]
        return (total,) in shapes and all(w.shape != (total,) for w in weights.values())

    def chained(self, first: int, second: int) -> bool:
        """Whether two nodes lie in two links of one chain, in this order."""
        for a, b in zip(self.paths[first], self.paths[second]):
            if a != b:
                return first < second and not isinstance(a, jax.tree_util.GetAttrKey)
        return False

    def states(self) -> Iterator[tuple[int, Any]]:
        """Each jaxsparse state with its place. There must be one."""
        if not any(map(is_state, self.nodes)):
            raise ValueError(
                "opt_state holds no jaxsparse state. It comes after params, and is the state of a "
                "chain with sparsify, selective_grad or compress in it; sparsify(None) gives a "
                "dense baseline. To restore a checkpoint, give tx.init(params) as its target."
            )
        return ((i, node) for i, node in enumerate(self.nodes) if is_state(node))

    def rebuild(self) -> PyTree:
        """`opt_state`, with any nodes that were replaced."""
        return jax.tree.unflatten(self.structure, self.nodes)


def sparsity_of(state: SparsityState | CompactState) -> SparsityState:
    """The sparsity state, which `compact` keeps inside its own."""
    return state.sparsity if isinstance(state, CompactState) else state


def dense_codes(state: SparsityState | CompactState) -> Arrays:
    """The codes of each masked parameter, in the parameter's shape."""
    if isinstance(state, SparsityState):
        return arrays(state.codes)
    indices, codes = arrays(state.indices), arrays(state.sparsity.codes)
    return {n: unpack(tuple(read_settings(state.shapes)[n]), indices[n], codes[n]) for n in codes}


def claimed(state: State) -> Arrays:
    """The state's arrays for the parameters that it acts on."""
    if isinstance(state, SelectiveGradState):
        return arrays(state.trainable)
    return arrays(
        state.residual if isinstance(state, CompressionState) else sparsity_of(state).codes
    )


def states_in(opt_state: PyTree) -> list[Any]:
    """Every jaxsparse state. Refuses two of one kind on one parameter."""
    states = [state for _, state in Survey(opt_state).states()]
    kinds = {SelectiveGradState: "selective_grad", CompressionState: "compress"}
    taken: dict[str, set[str]] = {}
    for state in states:
        kind, names = kinds.get(type(state), "sparsify"), claimed(state).keys()
        if twice := taken.setdefault(kind, set()) & names:
            raise ValueError(
                f"param_filter: two {kind} transformations both take {listing(sorted(twice))}. "
                "Give them filters that do not overlap."
            )
        taken[kind] |= names
    return states


def has_optimizer(opt_state: PyTree) -> bool:
    """Whether anything but jaxsparse has a state here, even an empty one."""
    nodes = jax.tree.leaves(opt_state, lambda n: is_state(n) or isinstance(n, optax.EmptyState))
    return any(isinstance(node, CompactState) or not is_state(node) for node in nodes)


def map_settled(opt_state: PyTree, value: bool | None) -> PyTree:
    """`opt_state` with every `settled` flag replaced."""

    def replace(node: Any) -> Any:
        flagged = is_state(node) and not isinstance(node, CompactState)
        return node._replace(settled=value) if flagged else node

    return jax.tree.map(replace, opt_state, is_leaf=is_state)
