"""Dotted names for the leaves of a pytree. All state is matched to parameters by name."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

PyTree = Any
Arrays = dict[str, jax.Array]


def normalise(text: str) -> str:
    """The one spelling of a name or a glob."""
    return text.replace("/", ".").removeprefix("params.")


def unboxed(path: jax.tree_util.KeyPath) -> jax.tree_util.KeyPath:
    """`path`, less the `.value` of an NNX or Linen box."""
    return path[:-1] if path and path[-1] == jax.tree_util.GetAttrKey("value") else path


def name_of(path: jax.tree_util.KeyPath) -> str:
    """The name of the leaf at `path`."""
    return normalise(jax.tree_util.keystr(unboxed(path), simple=True, separator="."))


def named(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """Every leaf of `tree`, by name."""
    leaves: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf):
        name = name_of(path)
        if name in leaves:
            raise ValueError(
                f"Two parameters are both called {name!r} ('/' and '.' are the same, and a "
                "leading 'params.' is dropped). Rename one."
            )
        leaves[name] = leaf
    return leaves


def arrays(tree: PyTree) -> Arrays:
    """The array leaves of `tree`, by name. An Equinox model also has functions as leaves."""
    return {name: leaf for name, leaf in named(tree).items() if hasattr(leaf, "dtype")}


def put(
    tree: PyTree, values: Mapping[str, Any], is_leaf: Callable[[Any], bool] | None = None
) -> PyTree:
    """`tree` with the named leaves replaced."""
    return jax.tree.map_with_path(
        lambda path, leaf: values.get(name_of(path), leaf), tree, is_leaf=is_leaf
    )


def printable(text: str) -> str:
    """`text`, with control characters spelled out so that a terminal does not obey them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def listing(names: Iterable[str], most: int = 5) -> str:
    """A few of `names`, for a message."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest
