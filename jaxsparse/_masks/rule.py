"""A rule: one sparsity algorithm with its options, read and checked."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core import options as _options
from jaxsparse._core.filters import Filter, default_filter, parse_filter
from jaxsparse._core.options import OptionError
from jaxsparse._core.schedules import Scalar, Schedule, Updates, parse_schedule
from jaxsparse._core.trees import Arrays, named
from jaxsparse._numerics.hashing import check_seed
from jaxsparse._numerics.patterns import UNSTRUCTURED, Pattern, parse_pattern


class Layer(NamedTuple):
    """One parameter, as an `update_mask`, `score` or `init_method` function sees it.

    Attributes:
      weights: the weights, zero where pruned. Under `ste`, the dense weights.
      grads: the unmasked gradient. None at `init`, and in `prune` without `grads`.
      mask: True where a weight is kept now.
      count: how many weights to keep, for a function that builds the mask itself.
      sparsity: the level at this step.
      step: 0 at `init`, n in the n-th `update`.
      key: a PRNG key that depends on the seed, the parameter's name and the step alone.
      noise: random scores in [1, 2), one for each block or channel, and cheaper than `key`.

    Example:
      >>> import jaxsparse
      >>> def most_positive(layer: Layer):
      ...     return layer.weights
      >>> jaxsparse.prune(jnp.array([[-9.0, 1.0]]), 0.5, score=most_positive).tolist()
      [[0.0, 1.0]]
    """

    weights: jax.Array
    grads: jax.Array | None
    mask: jax.Array
    count: Any  # type: ignore[assignment]
    sparsity: Scalar
    step: jax.Array
    key: jax.Array
    noise: jax.Array


Chooser = Callable[[Layer], Any]

NEVER = Updates(lambda step: step == 0, [0])


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """What to do with the parameters that `param_filter` matches. By default, keep them dense."""

    param_filter: Filter = default_filter
    algorithm: str = "dense"
    sparsity: Schedule = parse_schedule("sparsity", 0)  # noqa: RUF009 (immutable)
    level_given: bool = True
    updates: Updates = NEVER
    init_method: str | Chooser | Arrays | None = None
    default_init: str = "random"
    update_mask: Chooser | None = None
    drop_fraction: Schedule | None = None
    seed: Any = 0
    pattern: Pattern = UNSTRUCTURED
    distribution: str = "uniform"
    balance: tuple[int, int] = (1, 1)
    axis: int | None = None
    stacked_axes: int | None = None
    kept_first: bool = False  # a pruned weight ranks below every kept one
    ranks_gradients: bool = False
    decay: Scalar | None = None  # not None under straight-through

    @property
    def start(self) -> str | Chooser | Arrays:
        """Where the first mask comes from."""
        return self.default_init if self.init_method is None else self.init_method

    @property
    def start_is_given(self) -> bool:
        """Whether the first mask ignores the level and the update steps."""
        return isinstance(self.start, dict) or self.start == "from_zeros"

    def starts_sparse(self) -> bool:
        """Whether step 0 is an update step."""
        with jax.ensure_compile_time_eval():
            return bool(self.updates.due(np.int32(0)))  # NumPy compiles nothing

    def level(self, step: jax.Array, rounds: jax.Array) -> Scalar:
        """The sparsity at `step`, after `rounds` mask updates since `init`."""
        level, most = self.sparsity.at(step, rounds), self.pattern.level
        if most is None:
            return level
        return most if self.sparsity.constant is not None else jnp.minimum(level, most)


def make_rule(
    algorithm: str,
    *,
    sparsity: Any,
    updates: Updates,
    param_filter: Any,
    init_method: Any,
    seed: Any,
    pattern: Any,
    distribution: Any,
    axis: Any,
    stacked_axes: Any,
    balance_in_groups: Any = None,
    balance_out_groups: Any = None,
    **behaviour: Any,
) -> Rule:
    """Reads the options that all algorithms share. `behaviour` goes to `Rule` as it is."""
    check_seed(seed)
    pattern, init_method = parse_pattern(pattern), _parse_init_method(init_method)
    if isinstance(init_method, dict) and param_filter is None:
        param_filter = lambda name, _: name in init_method  # noqa: E731
    schedule = parse_schedule("sparsity", (pattern.level or 0) if sparsity is None else sparsity)
    rule = Rule(
        param_filter=parse_filter(param_filter),
        algorithm=algorithm,
        sparsity=schedule,
        level_given=sparsity is not None or pattern.n_of_m is not None,
        updates=updates.including(schedule.end),
        init_method=init_method,
        seed=seed,
        pattern=pattern,
        distribution=_options.choice("distribution", distribution, ["uniform", "erk", "global"]),
        balance=_parse_balance(balance_in_groups, balance_out_groups),
        axis=_options.optional_integer("axis", axis),
        stacked_axes=_options.optional_integer("stacked_axes", stacked_axes, 0),
        **behaviour,
    )
    _check_combination(rule)
    return rule


def _parse_init_method(spec: Any) -> str | Chooser | Arrays | None:
    if _options.is_mapping(spec):
        return {name: jnp.asarray(mask) for name, mask in named(dict(spec.items())).items()}
    if spec is None or callable(spec):
        return spec
    return _options.choice("init_method", spec, ["random", "topk", "from_zeros", "checkerboard"])


def _parse_balance(inputs: Any, outputs: Any) -> tuple[int, int]:
    if inputs is not None and outputs is not None:
        raise OptionError(
            "balance_in_groups",
            f"got {inputs!r} together with balance_out_groups={outputs!r}. Give only one.",
        )
    return (
        _options.optional_integer("balance_in_groups", inputs, 1) or 1,
        _options.optional_integer("balance_out_groups", outputs, 1) or 1,
    )


def _check_combination(rule: Rule) -> None:
    pattern, peak = rule.pattern, rule.sparsity.peak
    if not rule.level_given and not (rule.start_is_given and rule.update_mask is None):
        raise OptionError("sparsity", f"is missing. Give {rule.algorithm} a level, such as 0.9.")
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
    if rule.balance != (1, 1) and (pattern.n_of_m or rule.distribution == "global"):
        other = f"pattern {pattern.text!r}" if pattern.n_of_m else "distribution 'global'"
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
