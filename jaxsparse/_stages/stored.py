"""How a state records the config and the parameters that it was made for."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import optax

from jaxsparse._core.compat import BoxedMaskedNode
from jaxsparse._core.filters import Filter, matches, share_out
from jaxsparse._core.layout_options import LayoutOptions
from jaxsparse._core.trees import Arrays, PyTree, arrays, listing, name_of, unboxed

Settings = dict[str, optax.MaskedNode]

_UNSET = (None, False, "unstructured", "uniform")


def write_settings(values: Mapping[str, Any], node: type = optax.MaskedNode) -> Settings:
    """Plain data as a dict key: static under `jit`, and kept by every checkpoint library."""
    return {json.dumps(values, sort_keys=True): node()}


def read_settings(settings: Settings) -> dict[str, Any]:
    """The inverse of `write_settings`."""
    return json.loads(next(iter(settings)))


def without_defaults(**values: Any) -> dict[str, Any]:
    """Leaves out what is unset, so that a new option does not change old checkpoints' keys."""

    def is_unset(value: Any) -> bool:
        return any(value == unset and type(value) is type(unset) for unset in _UNSET)

    return {key: value for key, value in values.items() if not is_unset(value)}


def unless_placeholder(params: PyTree, settings: Settings) -> Any:
    """`settings`, or the stand-in for the parameters that `optax.tree_map_params` gives `init`.

    It compares the resulting state with the real one, whose settings depend on the real
    parameters. Wherever it finds its stand-in, any subtree will do.
    """
    is_empty_container = params is None or isinstance(params, Mapping | Sequence)
    structure: Any = jax.tree.structure(params)
    is_childless = structure.num_nodes == 1 and not jax.tree.leaves(params)
    return params if is_childless and not is_empty_container else settings


def shaped_like(params: PyTree, values: Arrays) -> PyTree:
    """The structure of `params`, holding `values`, and `optax.MaskedNode` elsewhere."""

    def leaf(path: jax.tree_util.KeyPath, _: Any) -> Any:
        nothing = optax.MaskedNode() if unboxed(path) == path else BoxedMaskedNode()
        return values.get(name_of(path), nothing)

    return jax.tree.map_with_path(leaf, params)


MISMATCH = (
    "opt_state does not fit this config and these parameters: {}. Use the config and the model "
    "that made it, or start afresh with tx.init(params)."
)


def mismatch(detail: str) -> ValueError:
    """The error for a state that was made for other parameters or options."""
    return ValueError(MISMATCH.format(detail))


def check_settings(stored: Settings, expected: Settings) -> None:
    """Refuses a state that was made with other options."""
    if list(stored) != list(expected):
        raise mismatch(f"it is for {', '.join(stored)}, not {', '.join(expected)}")


def check_fit(values: Mapping[str, Any], weights: Arrays) -> None:
    """Refuses state that has no parameter of its name and shape."""
    for name, value in values.items():
        shape = weights[name].shape if name in weights else "none"
        if shape != value.shape:
            raise mismatch(f"it has shape {value.shape} for {name!r}, and params have {shape}")


def taken_at_init(
    filters: Sequence[tuple[Filter, LayoutOptions]],
    stored: PyTree,
    weights: Arrays,
    dense: Sequence[bool] = (False,),
) -> list[list[str]]:
    """The names that each filter takes. Refuses a state that holds other ones."""
    names = set(arrays(stored))
    matched = []
    for chosen, layout in filters:
        try:
            matched.append(matches(chosen, weights, layout))
        except jax.errors.JAXTypeError:  # it reads values, which are traced by now
            if len(filters) > 1:
                raise
            matched.append([n for n in sorted(weights) if _takes(chosen, n, weights, n in names)])
    taken = share_out(matched)
    expected = {name for own, skip in zip(taken, dense) if not skip for name in own}
    if odd := expected ^ names:
        raise mismatch(f"they differ on whether param_filter takes {listing(sorted(odd))}")
    return taken


def _takes(chosen: Filter, name: str, weights: Arrays, at_init: bool) -> bool:
    try:
        return bool(matches(chosen, {name: weights[name]}))
    except jax.errors.JAXTypeError:
        return at_init
