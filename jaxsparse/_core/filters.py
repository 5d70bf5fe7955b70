"""Which parameters a transformation takes."""

import difflib
import fnmatch
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from jaxsparse._core.options import OptionError
from jaxsparse._core.trees import Arrays, listing, normalise

Predicate = Callable[[str, Any], bool]
FilterSpec = str | Sequence[str] | Predicate | None
Filter = tuple[str, ...] | Predicate

_NOT_A_WEIGHT_MATRIX = re.compile(
    r"""
    embed | norm | lm_head | pe_helper
    | (^|[._]) (wte | wpe | emb | ln\d* | bias(es)?) ([._]|$)
    | (^|[._]) (scales? | offset | gain | gamma | beta | cls | cls_?token) (_?\d+)? $
    | (^|\.) cls_[^.]*token[^.]* $
    | \. (?-i: b\d* | b_[^.]* ) $
    """,
    re.VERBOSE | re.IGNORECASE,
)


def default_filter(name: str, array: Any) -> bool:
    """Whether a parameter is a weight matrix, the filter that applies when none is given.

    It takes floating-point arrays of two or more dimensions, less embeddings, norms, biases,
    scales, class tokens, `lm_head` and `pe_helper`.

    Args:
      name: the parameter's dotted name.
      array: the parameter.

    Returns:
      True for a weight matrix.

    Example:
      >>> default_filter("mlp.kernel", jnp.ones((4, 4)))
      True
      >>> default_filter("attn.query.bias", jnp.ones((4, 4)))
      False
    """
    return array.ndim >= 2 and _floating(array) and not _NOT_A_WEIGHT_MATRIX.search(normalise(name))


def _floating(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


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


def matches(chosen: Filter, weights: Arrays) -> list[str]:
    """The sorted names of the `weights` that a filter matches."""
    if chosen is default_filter:  # at the top level, only a `w` beside it shows that `b` is a bias
        weights = {
            n: w for n, w in weights.items() if not (n[:1] == "b" and f"w{n[1:]}" in weights)
        }
    if callable(chosen):
        return sorted(name for name, array in weights.items() if chosen(name, array))
    pattern = re.compile("|".join(map(fnmatch.translate, chosen)))
    return sorted(filter(pattern.match, weights))


def share_out(matched: Sequence[list[str]]) -> list[list[str]]:
    """Each name goes to the first list that has it."""
    owner = {name: i for i, names in reversed(list(enumerate(matched))) for name in names}
    return [[name for name in names if owner[name] == i] for i, names in enumerate(matched)]


def select(
    filters: Sequence[Filter], weights: Arrays, dense: Sequence[bool] = (False,)
) -> list[list[str]]:
    """The names that each filter takes. Refuses, or warns of, what is likely a mistake."""
    matched = [matches(chosen, weights) for chosen in filters]
    taken = share_out(matched)
    if not weights:  # `tree_map_params`, or an empty `partition` group
        return taken
    matrices = set(matches(default_filter, weights))
    for chosen, found, own, keeps_dense in zip(filters, matched, taken, dense):
        if not found:
            raise OptionError("param_filter", _selects_nothing(chosen, weights))
        # A dense `head.*` that is left with the bias alone has lost what it was written for.
        lost = keeps_dense and chosen != ("*",) and matrices & {*found} and not matrices & {*own}
        if not own or lost:
            warnings.warn(
                f"param_filter: {_describe(chosen)} has no effect: earlier rules shadow the "
                "weights it matches. The first match wins, so move it up or remove it.",
                stacklevel=2,
            )
        for glob in () if callable(chosen) else chosen:
            if not matches((glob,), weights):
                warnings.warn(f"param_filter: {_selects_nothing((glob,), weights)}", stacklevel=2)
    return taken


def require_floating(names: Sequence[str], weights: Arrays) -> None:
    """Refuses parameters that cannot be trained or ranked."""
    for name in names:
        if not _floating(weights[name]):
            raise OptionError(
                "param_filter",
                f"matches {name!r}, which is {weights[name].dtype}, not floating point. "
                "Narrow the filter.",
            )


def _describe(chosen: Filter) -> str:
    if chosen is default_filter:
        return "the default filter (weight matrices, less embeddings, norms and lm_head)"
    return getattr(chosen, "__name__", "the function") if callable(chosen) else listing(chosen)


def _selects_nothing(chosen: Filter, weights: Arrays) -> str:
    near = list(weights)
    if not callable(chosen):
        near = difflib.get_close_matches(chosen[0].replace("*", ""), near, n=5, cutoff=0)
    return (
        f"{_describe(chosen)} selects no parameter. A glob must match a whole name; "
        f"the nearest names are {listing(near)}."
    )
