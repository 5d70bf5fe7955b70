"""Which values of a traced program follow from which."""

from collections.abc import Iterable
from typing import Any

from jax.extend import core


def downstream(jaxpr: core.Jaxpr, sources: Iterable[Any]) -> set[Any]:
    """`sources`, and the outputs of every operation that reads one of them, however indirectly."""
    reached = set(sources)
    for eqn in jaxpr.eqns:
        if any(isinstance(v, core.Var) and v in reached for v in eqn.invars):
            reached.update(eqn.outvars)
    return reached


def depends_on(jaxpr: core.Jaxpr, sources: Iterable[Any]) -> bool:
    """Whether any result of the program may depend on one of the variables `sources`."""
    reached = downstream(jaxpr, sources)
    return any(isinstance(v, core.Var) and v in reached for v in jaxpr.outvars)
