"""The sparsity algorithms. Each is a few lines on top of `dynamic`'s machinery."""

from typing import Any

import jax

from jaxsparse._core import options as _options
from jaxsparse._core.filters import FilterSpec
from jaxsparse._core.options import OptionError
from jaxsparse._core.schedules import (
    Scalar,
    ScheduleSpec,
    UpdateSpec,
    parse_schedule,
    parse_updates,
)
from jaxsparse._masks import scores as _scores
from jaxsparse._masks.rule import NEVER, Chooser, Layer, make_rule
from jaxsparse._stages.sparsity import Sparsifier, sparsifier

InitMethod = str | Chooser | dict[str, Any] | None


def _algorithm(name: str, arguments: dict[str, Any], **behaviour: Any) -> Sparsifier:
    """One rule, from a public function's `locals()`.

    The signatures spell every option out, for `help` and for `optax.inject_hyperparams`.
    """
    options = {k: v for k, v in arguments.items() if k != "update"} | behaviour
    if "score" in options:
        score = _scores.parse_score(options.pop("score"))
        options |= {"update_mask": score, "ranks_gradients": score is _scores.saliency}
    if "drop_fraction" in options:
        options["drop_fraction"] = parse_schedule("drop_fraction", options["drop_fraction"])
    updates = parse_updates(arguments["update"]) if "update" in arguments else NEVER
    rule = make_rule(name, updates=updates, **options)
    if name in ("set", "rigl") and arguments["update"] is None:
        raise OptionError("update", f"is None, but {name} needs it. Try update={{'freq': 100}}.")
    return sparsifier([rule])


def static(
    sparsity: Scalar | None = None,
    *,
    param_filter: FilterSpec = None,
    init_method: InitMethod = None,
    seed: int | jax.Array = 0,
    pattern: str = "unstructured",
    distribution: str = "uniform",
    axis: int | None = None,
    stacked_axes: int | None = None,
) -> Sparsifier:
    """One fixed mask. The options from `param_filter` on are those of every algorithm.

    Args:
      sparsity: the share of weights to prune, in [0, 1). It may be left out where N:M,
        `from_zeros` or your own masks imply it.
      param_filter: a glob over dotted names, a list of globs, or `(name, array) -> bool`.
        By default, `default_filter`.
      init_method: `"random"` (the default), `"topk"`, `"from_zeros"`, `"checkerboard"`, a
        `{name: mask}` dict, or a function from a `Layer` to scores or to a boolean mask.
      seed: an integer or a PRNG key.
      pattern: `"unstructured"`, `"N:M"`, `"RxC"` blocks (inputs by outputs), or `"channel"`.
      distribution: `"uniform"`, `"erk"` or `"global"`.
      axis: the input axis, where the parameter's name does not give the right one.
      stacked_axes: how many leading axes stack independent layers.

    Returns:
      An Optax transformation.

    Example:
      >>> import jax.numpy as jnp, jaxsparse
      >>> state = static(0.75).init({"kernel": jnp.ones((4, 4))})
      >>> int(jaxsparse.masks(state)["kernel"].sum())
      4
    """
    tx = _algorithm("static", locals())
    level = tx.rules[0].sparsity
    if level.constant is None:
        raise OptionError(
            "sparsity",
            f"got the schedule {sparsity!r}, but static needs a constant. Give a "
            "number, or choose the algorithm 'gmp'.",
        )
    if level.peak == 1:
        raise OptionError("sparsity", "got 1, which keeps nothing. Give a level below 1.")
    return tx


def gmp(
    sparsity: ScheduleSpec | None = None,
    update: UpdateSpec | None = None,
    *,
    score: str | Chooser = "magnitude",
    param_filter: FilterSpec = None,
    init_method: InitMethod = None,
    seed: int | jax.Array = 0,
    pattern: str = "unstructured",
    distribution: str = "uniform",
    axis: int | None = None,
    stacked_axes: int | None = None,
) -> Sparsifier:
    """Gradual magnitude pruning. It starts from `"topk"`; `static` lists the shared options.

    Args:
      sparsity: a schedule: a dict, a list with one level for each update, or an Optax schedule.
      update: `{"freq", "start", "stop"}`, `{"steps": [...]}`, or `step -> bool`. By default,
        every step.
      score: `"magnitude"`, `"random"`, `"saliency"` (|w * g|), or a function of a `Layer`.

    Returns:
      An Optax transformation.

    Example:
      >>> tx = gmp({"type": "cubic", "final": 0.9, "end": 1000}, update={"freq": 100})

    Reference:
      Zhu and Gupta, To prune, or not to prune, 2017.
    """
    tx = _algorithm("gmp", locals(), default_init="topk", kept_first=True)
    if sparsity is not None and isinstance(tx.rules[0].sparsity.constant, float):
        raise OptionError(
            "sparsity",
            f"got the constant {sparsity!r}, but gmp needs a schedule, such as "
            "{'type': 'cubic', 'final': 0.9, 'end': 1000}. For a constant, choose 'static'.",
        )
    return tx


def _set_scores(layer: Layer) -> tuple[jax.Array, jax.Array]:
    """Drop the smallest weights; grow at random."""
    return _scores.magnitude(layer), layer.noise


def set(
    sparsity: ScheduleSpec | None = None,
    update: UpdateSpec | None = None,
    drop_fraction: ScheduleSpec = 0.3,
    *,
    param_filter: FilterSpec = None,
    init_method: InitMethod = None,
    seed: int | jax.Array = 0,
    pattern: str = "unstructured",
    distribution: str = "uniform",
    axis: int | None = None,
    stacked_axes: int | None = None,
) -> Sparsifier:
    """Sparse evolutionary training: drops the smallest weights, and regrows at random.

    Args:
      sparsity: a level or a schedule. `static` lists the shared options.
      update: the update steps, as for `gmp`. Required.
      drop_fraction: the share of the kept weights that each update drops, or a schedule.

    Returns:
      An Optax transformation.

    Example:
      >>> tx = set(0.9, update={"freq": 100, "stop": 5000})

    Reference:
      Mocanu et al., Scalable training of artificial neural networks with adaptive sparse
      connectivity inspired by network science, 2018.
    """
    return _algorithm("set", locals(), update_mask=_set_scores)


def _rigl_scores(layer: Layer) -> tuple[jax.Array, jax.Array]:
    """Drop the smallest weights; grow where the gradient is largest."""
    return _scores.magnitude(layer), _scores.gradient(layer)


def rigl(
    sparsity: ScheduleSpec | None = None,
    update: UpdateSpec | None = None,
    drop_fraction: ScheduleSpec = 0.3,
    *,
    balance_in_groups: int | None = None,
    balance_out_groups: int | None = None,
    param_filter: FilterSpec = None,
    init_method: InitMethod = None,
    seed: int | jax.Array = 0,
    pattern: str = "unstructured",
    distribution: str = "uniform",
    axis: int | None = None,
    stacked_axes: int | None = None,
) -> Sparsifier:
    """RigL: drops the smallest weights, and regrows where the dense gradient is largest.

    Args:
      sparsity: a level or a schedule. `static` lists the shared options.
      update: the update steps, as for `gmp`. Required.
      drop_fraction: the share of the kept weights that each update drops, or a schedule.
      balance_in_groups: splits the input axis into this many equal parts, each ranked alone.
      balance_out_groups: the same for the output axis.

    Returns:
      An Optax transformation. It must come before the optimizer in a chain.

    Example:
      >>> decay = {"type": "cosine", "init": 0.3, "half_period": 5000}
      >>> tx = rigl(0.9, update={"freq": 100, "stop": 5000}, drop_fraction=decay)

    Reference:
      Evci et al., Rigging the Lottery: Making All Tickets Winners, 2020.
    """
    return _algorithm("rigl", locals(), update_mask=_rigl_scores, ranks_gradients=True)


def ste(
    sparsity: ScheduleSpec | None = None,
    update: UpdateSpec | None = None,
    decay: Scalar = 0.0,
    *,
    score: str | Chooser = "magnitude",
    param_filter: FilterSpec = None,
    init_method: InitMethod = None,
    seed: int | jax.Array = 0,
    pattern: str = "unstructured",
    distribution: str = "uniform",
    axis: int | None = None,
    stacked_axes: int | None = None,
) -> Sparsifier:
    """Straight-through pruning: pruned weights go on training in the state, and may return.

    Args:
      sparsity: a level or a schedule. It starts from `"topk"`; `static` lists the shared options.
      update: the update steps, as for `gmp`. By default, every step.
      decay: adds `decay * weight` to the gradient of each pruned weight, which gives SR-STE.
      score: as for `gmp`. It sees the dense weights.

    Returns:
      An Optax transformation.

    Example:
      >>> tx = ste(pattern="2:4", decay=2e-4)

    Reference:
      Zhou et al., Learning N:M Fine-grained Structured Sparse Neural Networks From Scratch, 2021.
    """
    if not isinstance(decay, jax.core.Tracer):
        decay = _options.number("decay", decay, 0)
    return _algorithm("ste", locals(), default_init="topk")


def dynamic(
    update_mask: Chooser,
    sparsity: ScheduleSpec | None = None,
    update: UpdateSpec | None = None,
    drop_fraction: ScheduleSpec = 0.3,
    *,
    param_filter: FilterSpec = None,
    init_method: InitMethod = None,
    seed: int | jax.Array = 0,
    pattern: str = "unstructured",
    distribution: str = "uniform",
    axis: int | None = None,
    stacked_axes: int | None = None,
) -> Sparsifier:
    """Your own algorithm, from one function.

    Args:
      update_mask: takes a `Layer` on each update step. It returns scores, of which the highest
        are kept; or a pair (drop scores, grow scores), used as in RigL; or a boolean mask.
      sparsity: a level or a schedule. `static` lists the shared options.
      update: the update steps, as for `gmp`. By default, every step.
      drop_fraction: as for `rigl`. It applies when `update_mask` returns a pair.

    Returns:
      An Optax transformation.

    Example:
      >>> def my_rigl(layer):
      ...     return abs(layer.weights), abs(layer.grads)
      >>> tx = dynamic(my_rigl, 0.9, update={"freq": 100})
    """
    if not callable(update_mask):
        raise OptionError("update_mask", f"got {update_mask!r}. Give a function of a Layer.")
    return _algorithm("dynamic", locals())


ALGORITHMS = {make.__name__: make for make in (static, gmp, set, rigl, ste, dynamic)}
