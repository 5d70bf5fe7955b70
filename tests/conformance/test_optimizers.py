"""Every first-order Optax optimizer, its wrappers, and every precision."""

import contextlib
import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ENTRANCES, assert_same_bits, flat, like, masks, mlp, normal, run, stepper, sweep
from table import COMPRESSED, TABLE, U, assert_held, each
from test_learning import REFUSED

import jaxsparse
from jaxsparse._core.compat import enable_x64

SPECIAL = {
    "noisy_sgd": lambda: optax.noisy_sgd(0.1, key=0),
    "polyak_sgd": optax.polyak_sgd,
    "muon": lambda: optax.contrib.muon(0.1, weight_decay=0.1),
    "schedule_free": lambda: optax.contrib.schedule_free_adamw(0.1, weight_decay=0.1),
    "cocob": optax.contrib.cocob,
}
ALIASES = inspect.getmembers(optax, lambda f: getattr(f, "__module__", "").endswith(".alias"))
OPTIMIZERS = {n: lambda make=make: make(0.1) for n, make in ALIASES if n.islower()} | SPECIAL
del OPTIMIZERS["lbfgs"], OPTIMIZERS["optimistic_adam"]  # second order; deprecated for its _v2
NOT_COMPACT = {"adafactor", "muon", "noisy_sgd", "rprop", "sm3", "cocob", "adabelief"}


def one_layer():
    return {"a": mlp()["a"]}


def quadratic(params, _):
    """The same gradient at each step, so that sign-based optimizers keep moving."""
    return like(params, 0)


@each("rigl", among=["rigl", "all_stages", "ste", "selective", "compact"])
@pytest.mark.parametrize("entrance", ENTRANCES)
@sweep("name", OPTIMIZERS, "adam", "adafactor", "rprop")
def test_optimizers(name, entrance, kind):
    refused = kind == "compact" and name in NOT_COMPACT
    if kind == "ste":
        refused = name in REFUSED["ste_enforced" if entrance == "enforce" else "ste"].split()
    with pytest.raises(ValueError, match="optimizer") if refused else contextlib.nullcontext():
        tx, start = TABLE[kind](OPTIMIZERS[name]()), one_layer()
        history = run(tx, start, 5, entrance, quadratic, value=jnp.float32(1))
    if refused:
        return
    for params, state in history:
        assert_held(kind, flat(start), flat(params), state)
    if kind != "rigl":
        return
    grown = masks(history[2][1])["a.kernel"] & ~masks(history[1][1])["a.kernel"]
    assert grown.any() and not flat(history[2][0])["a.kernel"][grown].any()
    assert any(flat(params)["a.kernel"][grown].any() for params, _ in history[3:])
    for path, leaf in flat(history[2][1][1]).items():
        divides = (
            "step_sizes" in path or ".scale." in path or (name == "adabelief" and "nu" in path)
        )
        if leaf.shape == grown.shape and not divides:
            assert not leaf[grown].any(), path


def test_schedule_free_evaluates_sparse_and_frozen_weights():
    stages = jaxsparse.rigl(0.5, U), jaxsparse.selective_grad(init_method=lambda w: w > 0)
    params, state = run(optax.chain(*stages, SPECIAL["schedule_free"]()), mlp(), 5)[-1]
    evaluated = optax.contrib.schedule_free_eval_params(state[-1], params)["a"]["kernel"]
    frozen = np.asarray(mlp()["a"]["kernel"] <= 0)
    assert not evaluated[~masks(state)["a.kernel"]].any()
    np.testing.assert_allclose(evaluated[frozen], params["a"]["kernel"][frozen], rtol=1e-5)


SHARED_OUT = ("global", "blocks_erk", "fan_in_erk")  # these must see the same layers in both runs
ONLY_A = {"a": True, "b": False}
WRAPPERS = {
    "named_chain": lambda wrap: optax.named_chain(
        ("z", wrap(optax.adam(0.1))), ("a", optax.identity())
    ),
    "apply_if_finite": lambda wrap: optax.apply_if_finite(wrap(optax.adam(0.1)), 2),
    "partition": lambda wrap: optax.partition(
        {"a": wrap(optax.adam(0.1)), "b": optax.sgd(1.0), "empty": wrap(optax.sgd(1.0))},
        {"a": "a", "b": "b"},
    ),
    "masked": lambda wrap: optax.masked(wrap(optax.adam(0.1)), ONLY_A),
    "masked_optimizer": lambda wrap: wrap(optax.masked(optax.adam(0.1), ONLY_A)),
    "inject_hyperparams": lambda wrap: optax.inject_hyperparams(lambda lr: wrap(optax.adam(lr)))(
        0.1
    ),
}


@functools.cache
def unwrapped(kind):
    start = mlp() | {"b": normal((3,))} if kind in SHARED_OUT else mlp()
    return start, run(TABLE[kind](optax.adam(0.1)), start, 3)[-1][0]["a"]


@each("all_stages")
@sweep("wrapper", WRAPPERS, "partition")
def test_wrappers_change_nothing(wrapper, kind):
    tx = WRAPPERS[wrapper](TABLE[kind])
    if kind == "compact" and wrapper == "apply_if_finite":  # it goes inside `compact`
        with pytest.raises(TypeError, match="PackedUpdate"):
            run(tx, mlp(), 1)
        return
    start, expected = unwrapped(kind)
    for entrance in ENTRANCES:
        chex.assert_trees_all_close(run(tx, start, 3, entrance)[-1][0]["a"], expected, atol=1e-5)


@pytest.mark.parametrize("make", [jaxsparse.rigl, jaxsparse.sparsify])
def test_the_level_may_be_injected(make):
    options = {"update": U} | ({"algorithm": "rigl"} if make is jaxsparse.sparsify else {})
    histories = [
        run(optax.chain(factory(0.75, **options), optax.sgd(0.1)), mlp(), 2)
        for factory in (make, optax.inject_hyperparams(make))
    ]
    chex.assert_trees_all_equal(*(masks(history[-1][1]) for history in histories))


@each("rigl", among=[kind for kind in TABLE if kind not in ("ste", "compress")])
def test_clipping_sees_only_the_gradients_that_count(kind):
    tx = TABLE[kind](optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0)))
    (before, _), (after, _) = run(tx, mlp(), 1)
    moved = optax.tree.norm(optax.tree.sub(after, before))
    assert moved == pytest.approx(1, abs=0.2 if kind in COMPRESSED else 1e-5)


@each("rigl")
@pytest.mark.parametrize("entrance", ENTRANCES)
def test_multisteps_equals_steps_on_the_mean_gradient(entrance, kind):
    def mean(params, i):
        return jax.tree.map(
            lambda a, b: a + (b - a) / 2, like(params, 2 * i - 1), like(params, 2 * i)
        )

    tx = TABLE[kind](optax.sgd(0.125, 0.5))
    nested = optax.chain(optax.MultiSteps(tx, 2).gradient_transformation())
    (expected, expected_state), (actual, state) = (
        run(tx, mlp(), 3, grads=mean)[-1],
        run(nested, mlp(), 6, entrance)[-1],
    )
    chex.assert_trees_all_close(actual, expected, atol=1e-5)
    chex.assert_trees_all_equal(masks(state), masks(expected_state))


@each("rigl", "compress", among=[kind for kind in TABLE if kind != "compact"])
@pytest.mark.parametrize("entrance", ENTRANCES)
def test_lookahead(entrance, kind):
    tx = optax.lookahead(TABLE[kind](optax.adamw(0.1)), 3, 0.5)
    start = optax.LookaheadParams.init_synced(mlp())
    if kind in (*COMPRESSED, "ste"):
        with pytest.raises(ValueError, match="without lookahead"):
            run(tx, start, 1, entrance)
        return
    for params, state in run(tx, start, 6, entrance, lambda p, i: like(p.fast, i)):
        for weights in params:
            assert_held(kind, flat(mlp()), flat(weights), state)
    chex.assert_trees_all_close(params.fast, params.slow, atol=1e-6)


@each("all_stages", "compact")
def test_tree_map_params(kind):
    tx = TABLE[kind](optax.adam(0.1))
    state = tx.init(mlp())
    marks = optax.tree_map_params(
        tx, lambda _: "param", state, transform_non_params=lambda _: "other"
    )
    for path, mark in jax.tree.leaves_with_path(marks):
        assert (mark == "param") == (getattr(path[-1], "key", None) in ("kernel", "bias"))


@each("rigl", among=[kind for kind in TABLE if kind not in ("selective",)])
def test_apply_masks_holds_an_average_of_the_weights(kind):
    history, ema = run(TABLE[kind](optax.adam(0.1)), mlp(), 3), optax.ema(0.9)
    ema_state = ema.init(mlp())
    for params, _ in history:
        average, ema_state = ema.update(params, ema_state)
    average, state = jaxsparse.apply_masks(average, history[-1][1])
    assert_held(kind, flat(mlp()), flat(average), state)


@each("all_stages")
@sweep("precision", ["bfloat16", "float16", "mixed", "float64"], "mixed")
def test_precision(precision, kind):
    with enable_x64(precision == "float64"):
        start = mlp(jnp.bfloat16) | {"b": mlp()["b"]} if precision == "mixed" else mlp(precision)
        tx = optax.MultiSteps(TABLE[kind](optax.sgd(0.1, 0.9)), 1)
        wide = "float64" if precision == "float64" else "float32"
        for entrance in ENTRANCES:
            history = run(tx, start, 3, entrance, lambda p, i: optax.tree.cast(like(p, i), wide))
            chex.assert_trees_all_equal_dtypes(start, *(params for params, _ in history))
            chex.assert_trees_all_equal_dtypes(*(state for _, state in history))
            assert_held(kind, flat(start), flat(history[-1][0]), history[-1][1])


@each("rigl", among=[kind for kind in TABLE if kind not in ("ste", "selective", "compress")])
@pytest.mark.parametrize("entrance", ENTRANCES)
def test_nan_gradients_of_pruned_weights_do_no_harm(entrance, kind):
    tx, start = TABLE[kind](optax.adam(0.1)), one_layer()
    params, state = jaxsparse.apply_masks(start, tx.init(start))
    step = jax.jit(stepper(tx, entrance))
    for i in range(4):
        grads = like(params, i)
        grads["a"]["kernel"] = jnp.where(masks(state)["a.kernel"], grads["a"]["kernel"], jnp.nan)
        params, state = step(params, state, grads)
        assert_held(kind, flat(start), flat(params), state)


def test_non_finite_gradients_on_an_update_step():
    def grads(params, i):
        return jax.tree.map(
            lambda g: g * jnp.where(g > 0, jnp.inf, jnp.nan) if i == 2 else g, like(params, i)
        )

    tx = TABLE["rigl"](optax.adam(0.1))
    params, state = run(tx, mlp(), 2, grads=grads)[-1]
    mask = masks(state)["a.kernel"]
    assert mask.sum() == 64 and not np.asarray(params["a"]["kernel"])[~mask].any()

    _, before, skipped, after = run(optax.apply_if_finite(tx, 2), mlp(), 3, grads=grads)
    assert_same_bits((skipped[0], skipped[1].inner_state), (before[0], before[1].inner_state))
    assert (masks(after[1])["a.kernel"] != masks(before[1])["a.kernel"]).any()
