"""The sparsity algorithms. Their signatures spell every option out, for `help` and for Optax."""

import jax

from jaxsparse._core import options
from jaxsparse._core.filters import FilterSpec
from jaxsparse._core.layout_options import LayoutSpec
from jaxsparse._core.options import OptionError
from jaxsparse._core.schedules import Scalar, ScheduleSpec, UpdateSpec, parse_schedule
from jaxsparse._masks import scores
from jaxsparse._masks.algorithm import Algorithm, Chooser
from jaxsparse._masks.rule import InitMethod, Shared, make_rule
from jaxsparse._masks.scores import ScoreSpec, with_score
from jaxsparse._stages.sparsity import Sparsifier, sparsifier


def static(
    sparsity: Scalar | None = None,
    *,
    param_filter: FilterSpec = None,
    init_method: InitMethod = None,
    seed: int | jax.Array = 0,
    pattern: str = "unstructured",
    distribution: str = "uniform",
    layout: LayoutSpec = None,
    axis: int | None = None,
    stacked_axes: int | None = None,
) -> Sparsifier:
    """One fixed mask.

    Args:
      sparsity: the share of weights to prune, in [0, 1). It may be left out where N:M,
        `from_zeros` or your own masks imply it. `sparsify` describes the other options.

    Returns:
      An Optax transformation.

    Example:
      >>> import jax.numpy as jnp, jaxsparse
      >>> state = static(0.75).init({"kernel": jnp.ones((4, 4))})
      >>> int(jaxsparse.masks(state)["kernel"].sum())
      4
    """
    shared = Shared(
        param_filter, init_method, seed, pattern, distribution, layout, axis, stacked_axes
    )
    rule = make_rule(Algorithm("static"), shared, sparsity)
    level = rule.sparsity
    if level.constant is None:
        raise OptionError(
            "sparsity",
            f"got the schedule {sparsity!r}, but static needs a constant. Give a "
            "number, or choose the algorithm 'gmp'.",
        )
    if level.peak == 1:
        raise OptionError("sparsity", "got 1, which keeps nothing. Give a level below 1.")
    return sparsifier([rule])


def gmp(
    sparsity: ScheduleSpec | None = None,
    update: UpdateSpec | None = None,
    *,
    score: ScoreSpec = "magnitude",
    track: Chooser | None = None,
    param_filter: FilterSpec = None,
    init_method: InitMethod = None,
    seed: int | jax.Array = 0,
    pattern: str = "unstructured",
    distribution: str = "uniform",
    layout: LayoutSpec = None,
    axis: int | None = None,
    stacked_axes: int | None = None,
) -> Sparsifier:
    """Gradual magnitude pruning. It starts from `"topk"`; `sparsify` lists the shared options.

    Args:
      sparsity: a schedule: a dict, a list with one level for each update, or an Optax schedule.
      update: `{"freq", "start", "stop"}`, `{"steps": [...]}`, or `step -> bool`. By default,
        every step.
      score: `"magnitude"`, `"random"`, `"saliency"` (|w * g|), `"movement"` (the running sum of
        -w * g), a function of a `Layer`, or scores as a tree or by name, which also choose the
        first mask.
      track: as for `dynamic`.

    Returns:
      An Optax transformation.

    Example:
      >>> tx = gmp({"type": "cubic", "final": 0.9, "end": 1000}, update={"freq": 100})

    Reference:
      Zhu and Gupta, To prune, or not to prune, 2017.
    """
    shared = Shared(
        param_filter, init_method, seed, pattern, distribution, layout, axis, stacked_axes
    )
    algorithm = Algorithm("gmp", first_mask="topk", prefers_kept=True, track=track)
    rule = make_rule(with_score(algorithm, score), shared, sparsity, update)
    if sparsity is not None and isinstance(rule.sparsity.constant, float):
        raise OptionError(
            "sparsity",
            f"got the constant {sparsity!r}, but gmp needs a schedule, such as "
            "{'type': 'cubic', 'final': 0.9, 'end': 1000}. For a constant, choose 'static'.",
        )
    return sparsifier([rule])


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
    layout: LayoutSpec = None,
    axis: int | None = None,
    stacked_axes: int | None = None,
) -> Sparsifier:
    """Sparse evolutionary training: drops the smallest weights, and regrows at random.

    Args:
      sparsity: a level or a schedule. `sparsify` lists the shared options.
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
    shared = Shared(
        param_filter, init_method, seed, pattern, distribution, layout, axis, stacked_axes
    )
    algorithm = Algorithm("set", scores.smallest_out_random_in)
    return _rewiring(algorithm, shared, sparsity, _required(update, algorithm), drop_fraction)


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
    layout: LayoutSpec = None,
    axis: int | None = None,
    stacked_axes: int | None = None,
) -> Sparsifier:
    """RigL: drops the smallest weights, and regrows where the dense gradient is largest.

    Args:
      sparsity: a level or a schedule. `sparsify` lists the shared options.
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
    shared = Shared(
        param_filter, init_method, seed, pattern, distribution, layout, axis, stacked_axes
    )
    algorithm = Algorithm("rigl", scores.smallest_out_steepest_in)
    update, balance = _required(update, algorithm), (balance_in_groups, balance_out_groups)
    return _rewiring(algorithm, shared, sparsity, update, drop_fraction, balance)


def ste(
    sparsity: ScheduleSpec | None = None,
    update: UpdateSpec | None = None,
    decay: Scalar = 0.0,
    *,
    score: ScoreSpec = "magnitude",
    track: Chooser | None = None,
    param_filter: FilterSpec = None,
    init_method: InitMethod = None,
    seed: int | jax.Array = 0,
    pattern: str = "unstructured",
    distribution: str = "uniform",
    layout: LayoutSpec = None,
    axis: int | None = None,
    stacked_axes: int | None = None,
) -> Sparsifier:
    """Straight-through pruning: pruned weights go on training in the state, and may return.

    Args:
      sparsity: a level or a schedule. It starts from `"topk"`; `sparsify` lists the shared options.
      update: the update steps, as for `gmp`. By default, every step.
      decay: adds `decay * weight` to the gradient of each pruned weight, which gives SR-STE.
      score: as for `gmp`. It sees the dense weights.
      track: as for `dynamic`.

    Returns:
      An Optax transformation.

    Example:
      >>> tx = ste(pattern="2:4", decay=2e-4)

    Reference:
      Zhou et al., Learning N:M Fine-grained Structured Sparse Neural Networks From Scratch, 2021.
    """
    if not isinstance(decay, jax.core.Tracer):
        decay = options.number("decay", decay, 0)
    shared = Shared(
        param_filter, init_method, seed, pattern, distribution, layout, axis, stacked_axes
    )
    algorithm = Algorithm("ste", first_mask="topk", straight_through=True, track=track)
    rule = make_rule(with_score(algorithm, score), shared, sparsity, update, decay=decay)
    return sparsifier([rule])


def dynamic(
    update_mask: Chooser,
    sparsity: ScheduleSpec | None = None,
    update: UpdateSpec | None = None,
    drop_fraction: ScheduleSpec = 0.3,
    *,
    track: Chooser | None = None,
    param_filter: FilterSpec = None,
    init_method: InitMethod = None,
    seed: int | jax.Array = 0,
    pattern: str = "unstructured",
    distribution: str = "uniform",
    layout: LayoutSpec = None,
    axis: int | None = None,
    stacked_axes: int | None = None,
) -> Sparsifier:
    """Your own algorithm, from one function.

    Args:
      update_mask: takes a `Layer` on each update step. It returns scores, of which the highest
        are kept; or a pair (drop scores, grow scores), used as in RigL; or a boolean mask.
      sparsity: a level or a schedule. `sparsify` lists the shared options.
      update: the update steps, as for `gmp`. By default, every step.
      drop_fraction: as for `rigl`. It applies when `update_mask` returns a pair.
      track: takes a `Layer` on every step, ahead of `update_mask`, and returns its next `state`.

    Returns:
      An Optax transformation.

    Example:
      >>> def my_rigl(layer):
      ...     return abs(layer.weights), abs(layer.grads)
      >>> tx = dynamic(my_rigl, 0.9, update={"freq": 100})
    """
    if not callable(update_mask):
        raise OptionError("update_mask", f"got {update_mask!r}. Give a function of a Layer.")
    shared = Shared(
        param_filter, init_method, seed, pattern, distribution, layout, axis, stacked_axes
    )
    algorithm = Algorithm("dynamic", update_mask, track=track)
    return _rewiring(algorithm, shared, sparsity, update, drop_fraction)


def _rewiring(
    algorithm: Algorithm,
    shared: Shared,
    sparsity: ScheduleSpec | None,
    update: UpdateSpec | None,
    drop_fraction: ScheduleSpec,
    balance: tuple[int | None, int | None] = (None, None),
) -> Sparsifier:
    drop = parse_schedule("drop_fraction", drop_fraction)
    rule = make_rule(algorithm, shared, sparsity, update, drop_fraction=drop, balance=balance)
    return sparsifier([rule])


def _required(update: UpdateSpec | None, algorithm: Algorithm) -> UpdateSpec:
    if update is None:
        problem = f"is None, but {algorithm.name} needs it. Try update={{'freq': 100}}."
        raise OptionError("update", problem)
    return update


ALGORITHMS = {make.__name__: make for make in (static, gmp, set, rigl, ste, dynamic)}
