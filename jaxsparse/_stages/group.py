"""`group`: several algorithms in one transformation."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxsparse._core.filters import FilterSpec, parse_filter
from jaxsparse._core.options import OptionError, is_mapping
from jaxsparse._masks.rule import Rule
from jaxsparse._stages.sparsity import Sparsifier, sparsifier


def group(
    *rules: Sparsifier
    | Mapping[Any, Sparsifier | None]
    | Iterable[Sparsifier | tuple[FilterSpec, Sparsifier | None]],
) -> Sparsifier:
    """Applies different algorithms to different parameters. The first match wins.

    Args:
      *rules: `{filter: algorithm}` dicts, lists of `(filter, algorithm)` pairs, algorithms and
        other groups, merged in order. A filter given here replaces the algorithm's own. None as
        the algorithm keeps a parameter dense.

    Returns:
      An Optax transformation.

    Example:
      >>> import jax.numpy as jnp, jaxsparse
      >>> tx = group({"head.*": None, "*.kernel": jaxsparse.static(0.5)})
      >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
      >>> list(jaxsparse.masks(tx.init(params)))
      ['body.kernel']
    """
    merged = [rule for argument in rules for rule in _rules_in(argument)]
    if not merged and not any(isinstance(argument, Sparsifier) for argument in rules):
        raise OptionError(
            "group", "has no rules. Give {filter: algorithm}, or use sparsify(None) for dense."
        )
    return sparsifier(merged)


def _rules_in(argument: Any) -> Sequence[Rule]:
    match argument:
        case Sparsifier():
            return argument.rules
        case (chosen, None) if not isinstance(chosen, Sparsifier):
            return [Rule(parse_filter(chosen))]
        case (chosen, Sparsifier() as algorithm) if _is_filter(chosen):
            if len(algorithm.rules) > 1:
                raise OptionError(
                    "group",
                    f"{chosen!r} maps to a group, whose rules need their own filters. "
                    "Pass that group as a further argument.",
                )
            rule = algorithm.rules[0] if algorithm.rules else Rule()
            return [dataclasses.replace(rule, param_filter=parse_filter(chosen))]
        case list() | tuple() if not any(map(_is_filter, argument)):
            return [rule for entry in argument for rule in _rules_in(entry)]
    if is_mapping(argument):
        return _rules_in(list(argument.items()))
    raise OptionError(
        "group", f"got {argument!r}. Map each filter to an algorithm, such as static(0.9), or None."
    )


def _is_filter(value: Any) -> bool:
    globs = isinstance(value, list | tuple) and value and all(isinstance(v, str) for v in value)
    return bool(globs) or isinstance(value, str) or callable(value)
