"""The optimizer's state follows the masks, whatever it is called. Other state is left alone."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ENTRANCES, assert_same_bits, like, masks, mx_reference, normal, run

import jaxsparse
from jaxsparse import compact, rigl

U = {"freq": 2}
PARAMS = {"a": {"kernel": normal((16, 8))}}
RAMP = jaxsparse.gmp({"type": "cubic", "final": 0.5, "end": 4}, U)


class Own(NamedTuple):
    scale: Any


def watcher(start, gather):
    """Keeps state, and passes the gradients on as they are."""

    def update(grads, state, params=None):
        return grads, Own(jax.tree.map(gather, state.scale, grads))

    return optax.GradientTransformation(lambda p: Own(jax.tree.map(start, p)), update)


FISHER = watcher(jnp.zeros_like, lambda total, g: total + g * g)
FIRST_WEIGHTS = watcher(jnp.copy, lambda first, g: first)


def momentum(wrap, unwrap, start=0.0):
    """SGD with momentum, whose state is laid out by `wrap`."""

    def update(grads, state, params=None):
        trace = jax.tree.map(lambda m, g: start + 0.5 * (m - start) + g, unwrap(state), grads)
        return jax.tree.map(lambda m: -0.25 * (m - start), trace), wrap(trace)

    return optax.GradientTransformation(lambda p: wrap(optax.tree.full_like(p, start)), update)


OWN_OPTIMIZERS = {
    "called_scale": momentum(Own, lambda state: state.scale),
    "inside_each_name": momentum(
        lambda tree: {"a.kernel": {"m": tree["a"]["kernel"]}},
        lambda state: {"a": {"kernel": state["a.kernel"]["m"]}},
    ),
    "masked": optax.masked(momentum(lambda tree: tree, lambda state: state), True),
    "from_ones": momentum(Own, lambda state: state.scale, 1.0),
}


@pytest.mark.parametrize("entrance", ENTRANCES)
@pytest.mark.parametrize("stage", [rigl(0.5, U), RAMP], ids=["rigl", "gmp"])
def test_a_users_own_state_survives(stage, entrance):
    tx = optax.chain(FISHER, FIRST_WEIGHTS, stage, FIRST_WEIGHTS, optax.adam(0.01))
    state = run(tx, PARAMS, 6, entrance)[-1][1]
    fisher = sum(like(PARAMS, i)["a"]["kernel"] ** 2 for i in range(1, 7))
    np.testing.assert_allclose(state[0].scale["a"]["kernel"], fisher, rtol=1e-5)
    assert_same_bits([state[1].scale, state[3].scale], [PARAMS, PARAMS])


def test_an_optax_average_ahead_of_the_sparsifier_survives():
    tx = optax.chain(optax.ema(0.5), jaxsparse.set(0.5, U), optax.sgd(0.1))
    assert run(tx, PARAMS, 2)[-1][1][0].ema["a"]["kernel"].all()


@pytest.mark.parametrize("combine", [optax.chain, compact])
@pytest.mark.parametrize("name", OWN_OPTIMIZERS)
def test_a_users_own_momentum_equals_optaxs(name, combine):
    if (name, combine) == ("from_ones", compact):
        with pytest.raises(ValueError, match="does not start from zero"):
            compact(rigl(0.5, U), OWN_OPTIMIZERS[name]).init(PARAMS)
        return
    expected = run(optax.chain(rigl(0.5, U), optax.sgd(0.25, 0.5)), PARAMS, 7)[-1][0]
    actual = run(combine(rigl(0.5, U), OWN_OPTIMIZERS[name]), PARAMS, 7)[-1][0]
    chex.assert_trees_all_close(actual, expected, atol=1e-5)


def test_stored_weights_survive_a_first_pruning_that_comes_late():
    tx = optax.chain(jaxsparse.gmp([0.75], {"steps": [2]}), FIRST_WEIGHTS, optax.sgd(9.0))
    assert_same_bits(run(tx, PARAMS, 3)[-1][1][1].scale, PARAMS)


def test_a_users_optimizer_ahead_of_rigl_is_refused():
    with pytest.raises(ValueError, match="comes after an optimizer"):
        run(optax.chain(OWN_OPTIMIZERS["called_scale"], rigl(0.5, U), optax.scale(1.0)), PARAMS, 1)


def test_compact_refuses_state_that_it_cannot_move():
    pair = momentum(
        lambda tree: jax.tree.map(lambda m: jnp.stack([m, m]), tree),
        lambda state: jax.tree.map(lambda m: m[0], state),
    )
    with pytest.raises(ValueError, match="not laid out like the parameters"):
        compact(rigl(0.5, U), pair).init(PARAMS)


@pytest.mark.parametrize("combine", [optax.chain, compact])
def test_moments_without_names_are_refused(combine):
    unnamed = momentum(jax.tree.leaves, jax.tree.structure(PARAMS).unflatten)
    with pytest.raises(ValueError, match=r"like (the )?param"):
        run(combine(rigl(0.5, U), unnamed), PARAMS, 1)


def test_acprop_takes_ordinary_steps_with_grown_weights():
    history = run(optax.chain(rigl(0.5, {"freq": 9}), optax.contrib.acprop(1e-3)), PARAMS, 11)
    grown = masks(history[9][1])["a.kernel"] & ~masks(history[8][1])["a.kernel"]
    assert 0 < abs(history[11][0]["a"]["kernel"][grown]).max() < 0.02


def test_ste_decays_the_hidden_weights_too():
    tx = optax.chain(jaxsparse.ste(0.5), optax.adamw(0.1, weight_decay=1.0))
    params, state = run(tx, PARAMS, 3, "enforce", lambda p, _: optax.tree.zeros_like(p))[-1]
    dense = optax.tree.add(params, state[0].residual)
    chex.assert_trees_all_close(dense, optax.tree.scale(0.9**3, PARAMS), atol=1e-6)
    with pytest.raises(ValueError, match=r"may decay only.*jaxsparse.enforce"):
        run(tx, PARAMS, 1)


@pytest.mark.parametrize("format", ["mx8", "mx10", "mxfp8-e5m2"])
def test_enforce_lands_on_the_grid_from_any_weights(format):
    start = {"kernel": normal((64, 64)) * 10.0 ** normal((64, 64), 1)}
    tx = optax.chain(jaxsparse.compress(format, None), optax.sgd(1.0))
    history = run(tx, start, 2, "enforce", start_sparse=False)
    for params, _ in history[1:]:
        np.testing.assert_array_equal(params["kernel"], mx_reference(params["kernel"], format))
    total = history[-1][0]["kernel"] + history[-1][1][0].residual["kernel"]
    expected = start["kernel"] - like(start, 1)["kernel"] - like(start, 2)["kernel"]
    np.testing.assert_allclose(total, expected, rtol=1e-5, atol=1e-5)


def test_compact_with_lamb_equals_the_plain_chain_or_stops():
    plain, packed = (c(jaxsparse.static(0.5), optax.lamb(0.1)) for c in (optax.chain, compact))
    chex.assert_trees_all_close(*(run(tx, PARAMS, 2)[-1][0] for tx in (plain, packed)), atol=1e-6)
    with pytest.raises(Exception, match=r"takes norms.*apply_masks"):
        run(packed, PARAMS, 1, start_sparse=False)
