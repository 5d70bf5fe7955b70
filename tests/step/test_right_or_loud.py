"""A bare chain with `optax.apply_updates` gives the right weights, or raises."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ENTRANCES, assert_same_bits, like, masks, mlp, run, stepper

import jaxsparse
from jaxsparse import compress, rigl, selective_grad, static

LOUD = r"(?s)jaxsparse.apply_updates.*jaxsparse.enforce"


@pytest.mark.parametrize("stage", [static(0.5), selective_grad(), jaxsparse.sparsify(None)])
def test_a_right_result_just_works(stage):
    tx = optax.chain(stage, optax.adam(0.1))
    chex.assert_trees_all_close(
        run(tx, mlp(), 4, "bare")[-1][0], run(tx, mlp(), 4)[-1][0], atol=1e-6
    )


@pytest.mark.parametrize(
    ("stage", "start_sparse", "good_steps"),
    [
        (static(0.5), False, 1),
        (rigl(0.5, {"freq": 3}), True, 3),
        (jaxsparse.ste(0.5), True, 1),
        (selective_grad(), True, 1),
        (compress("mxfp4", "*.kernel"), True, 1),
    ],
)
def test_a_wrong_result_raises_on_the_next_update(stage, start_sparse, good_steps):
    tx = optax.chain(stage, optax.adamw(0.1, weight_decay=0.1))
    params, state = run(tx, mlp(), good_steps, "bare", start_sparse=start_sparse)[-1]
    with pytest.raises(Exception, match=LOUD):
        jax.block_until_ready(tx.update(params, state, params))


def test_dropping_the_state_with_the_cleared_moments_raises():
    tx = optax.chain(rigl(0.5, {"freq": 2}), optax.adam(0.1))
    params, state = jaxsparse.apply_masks(mlp(), tx.init(mlp()))
    for i in 1, 2:
        updates, state = tx.update(like(params, i), state, params)
        params, _ = jaxsparse.apply_updates(params, updates, state)
    with pytest.raises(Exception, match="not cleared after a mask update"):
        jax.block_until_ready(tx.update(params, state, params))


def test_a_run_moves_from_enforce_to_apply_updates_right_after_a_mask_update():
    tx = optax.chain(rigl(0.5, {"freq": 2}), optax.adam(0.1))
    carry = run(tx, mlp(), 2, "enforce")[-1]
    weights, _ = jax.jit(stepper(tx))(*carry, like(mlp(), 3))
    chex.assert_trees_all_close(weights, run(tx, mlp(), 3)[-1][0], atol=1e-6)


@pytest.mark.parametrize("stage", [jaxsparse.ste(0.5), compress("mxfp4", "*.kernel")])
def test_dropping_the_returned_state_raises(stage):
    tx = optax.chain(stage, optax.sgd(1.0))
    params, state = jaxsparse.apply_masks(mlp(), tx.init(mlp()))
    updates, state = tx.update(like(params, 1), state, params)
    params, _ = jaxsparse.apply_updates(params, updates, state)
    with pytest.raises(Exception, match="keep both its results"):
        jax.block_until_ready(tx.update(params, state, params))


def test_compressed_weights_that_do_not_train_just_work():
    tx = optax.chain(compress("mxfp4", "*.kernel"), optax.set_to_zero())
    history = run(tx, mlp(), 3, "bare")
    chex.assert_trees_all_equal(history[-1][0], history[0][0])


def test_under_vmap_only_a_real_fault_raises():
    tx = optax.chain(static(0.5), optax.sgd(0.1))
    dense = jax.tree.map(lambda x: jnp.stack([x, -x]), mlp())
    params, state = jax.vmap(lambda p: jaxsparse.apply_masks(p, tx.init(p)))(dense)
    step = jax.jit(jax.vmap(stepper(tx, "bare")))
    params, state = step(*step(params, state, dense), dense)
    params["a"]["kernel"] = params["a"]["kernel"].at[1].set(1.0)
    with pytest.raises(Exception, match=LOUD):
        jax.block_until_ready(step(params, state, dense))


def test_packed_updates_are_refused():
    with pytest.raises(TypeError, match=LOUD):
        run(jaxsparse.compact(static(0.5), optax.adam(0.1)), mlp(), 1, "bare")


def test_apply_masks_is_idempotent():
    tx = optax.chain(jaxsparse.ste(0.5), compress("mxfp4", "*.kernel"), optax.adam(0.1))
    for params, state in run(tx, mlp(), 2):
        assert_same_bits(jaxsparse.apply_masks(params, state), (params, state))


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_a_dense_runs_adam_state_carries_over(entrance):
    params, adam = mlp(), optax.adam(0.1)
    adam_state = adam.init(params)
    for i in range(3):
        params, adam_state = stepper(adam, "bare")(params, adam_state, like(params, i))
    tx = optax.chain(static(0.5, init_method="topk"), adam)
    state, step = (tx.init(params)[0], adam_state), jax.jit(stepper(tx, entrance))
    for i in range(3):
        params, state = step(params, state, like(params, i))
        for tree in params, state[1][0].mu, state[1][0].nu:
            np.testing.assert_array_equal(tree["a"]["kernel"] != 0, masks(state)["a.kernel"])
