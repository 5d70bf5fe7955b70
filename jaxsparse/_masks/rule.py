"""A rule: one sparsity algorithm with its options, read and checked."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core import options
from jaxsparse._core.default_filter import default_filter
from jaxsparse._core.filters import Filter, FilterSpec, parse_filter
from jaxsparse._core.layout_options import LayoutOptions, LayoutSpec, parse_layout
from jaxsparse._core.options import OptionError
from jaxsparse._core.schedules import Scalar, Schedule, Updates, parse_schedule, parse_updates
from jaxsparse._core.trees import Arrays, named
from jaxsparse._masks.algorithm import DENSE, Algorithm, Chooser
from jaxsparse._numerics.hashing import check_seed
from jaxsparse._numerics.patterns import FAN_IN, UNSTRUCTURED, Pattern, parse_pattern

InitMethod = str | Chooser | Mapping[str, Any] | None

NEVER = Updates(lambda step: step == 0, [0])
_ZERO, _NO_LAYOUT = parse_schedule("sparsity", 0), LayoutOptions()


class Shared(NamedTuple):
    """The options that every algorithm takes, as the user wrote them."""

    param_filter: FilterSpec
    init_method: InitMethod
    seed: int | jax.Array
    pattern: str
    distribution: str
    layout: LayoutSpec
    axis: int | None
    stacked_axes: int | None


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """What to do with the parameters that `param_filter` matches. By default, keep them dense."""

    param_filter: Filter = default_filter
    algorithm: Algorithm = DENSE
    sparsity: Schedule = _ZERO
    level_given: bool = True
    updates: Updates = NEVER
    init_method: str | Chooser | Arrays | None = None
    drop_fraction: Schedule | None = None
    seed: Any = 0
    pattern: Pattern = UNSTRUCTURED
    distribution: str = "uniform"
    balance: tuple[int, int] = (1, 1)
    layout: LayoutOptions = _NO_LAYOUT
    decay: Scalar = 0.0  # of the hidden weights under straight-through

    @property
    def is_dense(self) -> bool:
        """Whether the rule masks nothing."""
        return self.algorithm is DENSE

    @property
    def changes_masks(self) -> bool:
        """Whether there is any mask but the first."""
        return self.algorithm.update_mask is not None

    @property
    def start(self) -> str | Chooser | Arrays:
        """Where the first mask comes from."""
        return self.algorithm.first_mask if self.init_method is None else self.init_method

    @property
    def start_is_given(self) -> bool:
        """Whether the first mask ignores the level and the update steps."""
        return isinstance(self.start, dict) or self.start == "from_zeros"

    @property
    def ignores_level(self) -> bool:
        """Whether every mask does."""
        return self.start_is_given and not self.changes_masks

    def starts_sparse(self) -> bool:
        """Whether step 0 is an update step."""
        with jax.ensure_compile_time_eval():
            return bool(self.updates.due(np.int32(0)))  # NumPy compiles nothing

    def level(self, step: Any, rounds: Any) -> Scalar:
        """The sparsity at `step`, after `rounds` mask updates since `init`."""
        level, most = self.sparsity.at(step, rounds), self.pattern.level
        if most is None:
            return level
        return most if self.sparsity.constant is not None else jnp.minimum(level, most)


def make_rule(
    algorithm: Algorithm,
    shared: Shared,
    sparsity: Any,
    update: Any = None,
    *,
    drop_fraction: Schedule | None = None,
    balance: tuple[Any, Any] = (None, None),
    decay: Scalar = 0.0,
) -> Rule:
    """Reads an algorithm's options."""
    check_seed(shared.seed)
    if not (algorithm.track is None or callable(algorithm.track)):
        raise OptionError("track", f"got {algorithm.track!r}. Give a function of a Layer.")
    pattern, init_method = parse_pattern(shared.pattern), _parse_init_method(shared.init_method)
    param_filter = parse_filter(shared.param_filter)
    if isinstance(init_method, dict) and shared.param_filter is None:
        param_filter = lambda name, _: name in init_method  # noqa: E731
    schedule = parse_schedule("sparsity", (pattern.level or 0) if sparsity is None else sparsity)
    updates = parse_updates(update) if algorithm.update_mask else NEVER
    distributions = ["uniform", "erk", "global"]
    rule = Rule(
        param_filter=param_filter,
        algorithm=algorithm,
        sparsity=schedule,
        level_given=sparsity is not None or pattern.n_of_m is not None,
        updates=updates.including(schedule.end),
        init_method=init_method,
        drop_fraction=drop_fraction,
        seed=shared.seed,
        pattern=pattern,
        distribution=options.choice("distribution", shared.distribution, distributions),
        balance=_parse_balance(*balance),
        layout=parse_layout(shared.layout, shared.axis, shared.stacked_axes),
        decay=decay,
    )
    _check_combination(rule)
    return rule


def _parse_init_method(spec: Any) -> str | Chooser | Arrays | None:
    if options.is_mapping(spec):
        return {name: jnp.asarray(mask) for name, mask in named(dict(spec.items())).items()}
    if spec is None or callable(spec):
        return spec
    return options.choice("init_method", spec, ["random", "topk", "from_zeros", "checkerboard"])


def _parse_balance(inputs: Any, outputs: Any) -> tuple[int, int]:
    if inputs is not None and outputs is not None:
        raise OptionError(
            "balance_in_groups",
            f"got {inputs!r} together with balance_out_groups={outputs!r}. Give only one.",
        )
    return (
        options.optional_integer("balance_in_groups", inputs, 1) or 1,
        options.optional_integer("balance_out_groups", outputs, 1) or 1,
    )


def _check_combination(rule: Rule) -> None:
    pattern, peak = rule.pattern, rule.sparsity.peak
    if not rule.level_given and not rule.ignores_level:
        name = rule.algorithm.name
        raise OptionError("sparsity", f"is missing. Give {name} a level, such as 0.9.")
    if pattern.level is not None and peak is not None and abs(peak - pattern.level) > 0.005:
        raise OptionError(
            "sparsity",
            f"{peak:g} contradicts pattern {pattern.text!r}, which means {pattern.level:g}. "
            "Give that level, or leave the level out.",
        )
    if pattern.n_of_m and rule.distribution != "uniform":
        raise OptionError(
            "distribution",
            f"{rule.distribution!r} has nothing to share out, since pattern {pattern.text!r} "
            "fixes every layer's density. Leave one of them out.",
        )
    if pattern == FAN_IN and rule.distribution == "global":
        raise OptionError(
            "distribution",
            "'global' ranks all weights together, but pattern 'fan_in' ranks those of each output. "
            "Use 'uniform' or 'erk'.",
        )
    if rule.balance != (1, 1) and (pattern.ranks_within_outputs or rule.distribution == "global"):
        is_global = rule.distribution == "global"
        other = "distribution 'global'" if is_global else f"pattern {pattern.text!r}"
        raise OptionError(
            "balance_in_groups" if rule.balance[0] > 1 else "balance_out_groups",
            f"{max(rule.balance)} and {other} both say what is ranked together. Leave one out.",
        )
    if rule.start == "checkerboard" and (pattern != UNSTRUCTURED or rule.distribution != "uniform"):
        raise OptionError(
            "init_method",
            f"'checkerboard' is a pattern of its own, and cannot follow pattern {pattern.text!r} "
            f"with distribution {rule.distribution!r}. Use 'random' or 'topk'.",
        )
