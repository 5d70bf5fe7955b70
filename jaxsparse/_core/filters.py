"""Which parameters a transformation takes."""

import difflib
import fnmatch
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from jaxsparse._core.default_filter import default_filter
from jaxsparse._core.layout_options import LayoutOptions
from jaxsparse._core.options import OptionError
from jaxsparse._core.trees import Arrays, listing, normalise

Predicate = Callable[[str, Any], bool]
FilterSpec = str | Sequence[str] | Predicate | None
Filter = tuple[str, ...] | Predicate

_NO_LAYOUT = LayoutOptions()


def parse_filter(spec: FilterSpec) -> Filter:
    """A predicate, or a tuple of globs."""
    if spec is None:
        return default_filter
    if callable(spec):
        return spec
    globs = [spec] if isinstance(spec, str) else spec
    if not (isinstance(globs, list | tuple) and globs and all(isinstance(g, str) for g in globs)):
        raise OptionError(
            "param_filter",
            f"got {spec!r}. Give a glob such as '*.kernel', a list of globs, or a function "
            "(name, array) -> bool.",
        )
    return tuple(normalise(glob) for glob in globs)


def matches(chosen: Filter, weights: Arrays, layout: LayoutOptions = _NO_LAYOUT) -> list[str]:
    """The sorted names of the `weights` that a filter matches."""
    if chosen is default_filter:
        return layout.default_names(weights)
    if callable(chosen):
        return sorted(name for name, array in weights.items() if chosen(name, array))
    pattern = re.compile("|".join(map(fnmatch.translate, chosen)))
    return sorted(filter(pattern.match, weights))


def share_out(matched: Sequence[list[str]]) -> list[list[str]]:
    """Each name goes to the first list that has it."""
    seen: set[str] = set()
    taken = []
    for names in matched:
        taken.append([name for name in names if name not in seen])
        seen.update(names)
    return taken


def select(chosen: Filter, weights: Arrays, layout: LayoutOptions = _NO_LAYOUT) -> list[str]:
    """The names that a filter matches. Refuses a filter, or one of its globs, that finds none."""
    names = matches(chosen, weights, layout)
    if not weights:  # `tree_map_params`, or an empty `partition` group
        return names
    if not names:
        raise OptionError("param_filter", _selects_nothing(chosen, weights))
    for glob in () if callable(chosen) else chosen:
        if not matches((glob,), dict.fromkeys(names)):  # type: ignore[arg-type]
            raise OptionError("param_filter", _selects_nothing((glob,), weights))
    return names


def require_floating(names: Sequence[str], weights: Arrays) -> None:
    """Refuses parameters that cannot be trained or ranked."""
    for name in names:
        if not jnp.issubdtype(weights[name].dtype, jnp.floating):
            raise OptionError(
                "param_filter",
                f"matches {name!r}, which is {weights[name].dtype}, not floating point. "
                "Narrow the filter.",
            )


def describe(chosen: Filter) -> str:
    """A filter, for a message."""
    if chosen is default_filter:
        return "the default filter (weight matrices, less embeddings, norms and vocabulary heads)"
    return getattr(chosen, "__name__", "the function") if callable(chosen) else listing(chosen)


def _selects_nothing(chosen: Filter, weights: Arrays) -> str:
    near = list(weights)
    if not callable(chosen):
        near = difflib.get_close_matches(chosen[0].replace("*", ""), near, n=5, cutoff=0)
    return (
        f"{describe(chosen)} selects no parameter. A glob must match a whole name; "
        f"the nearest names are {listing(near)}."
    )
