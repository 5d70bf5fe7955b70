"""Levels that rise, first masks from zeros, and rankings that could cut a model in two."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import highest, masks, mlp, normal, run

import jaxsparse
from jaxsparse import gmp, rigl, sparsify

PARAMS = {"kernel": normal((20, 20))}


def with_sgd(tx):
    return optax.chain(tx, optax.sgd(0.1))


@pytest.mark.parametrize("algorithm", [rigl, jaxsparse.set])
@pytest.mark.parametrize("start", [0, 1])
def test_a_rising_level_is_followed_exactly(algorithm, start):
    ramp = {"type": "cubic", "init": 0.5, "final": 0.98, "end": 4}
    drop = {"type": "cosine", "init": 0.3, "half_period": 4}
    history = run(with_sgd(algorithm(ramp, {"start": start, "stop": 5}, drop)), PARAMS, 4)
    expected = [round(400 * (0.02 + 0.48 * (1 - t / 4) ** 3)) for t in range(1, 5)]
    assert [masks(state)["kernel"].sum() for _, state in history[1:]] == expected


@pytest.mark.parametrize("algorithm", ["gmp", "rigl"])
def test_a_global_ranking_keeps_every_layer_connected(algorithm):
    scales = jnp.array([1, 1e-4]).reshape(2, 1, 1)
    params = {"a": normal((16, 16)), "b": scales * normal((2, 16, 16), 1)}
    ramp = {"type": "cubic", "final": 0.75, "end": 3}
    options = {"update": {"freq": 1}, "distribution": "global", "layout": {"b": "sio"}}
    tx = optax.chain(sparsify(ramp, algorithm=algorithm, **options), optax.sgd(0.0))
    found = masks(run(tx, params, 3, grads=lambda p, _: p)[-1][1])
    assert found["a"].sum() + found["b"].sum() == 192
    np.testing.assert_array_equal(found["b"][1], highest(abs(params["b"][1]), 16))


@pytest.mark.parametrize("pattern", ["unstructured", "2:4"])
def test_from_zeros_trains_a_layer_that_starts_at_zero(pattern):
    params = jaxsparse.prune(mlp(), pattern="2:4")
    params["b"]["kernel"] *= 0
    tuned, _ = run(with_sgd(sparsify(init_method="from_zeros", pattern=pattern)), params, 1)[-1]
    assert (tuned["b"]["kernel"] != 0).mean() == (0.5 if pattern == "2:4" else 1)
    np.testing.assert_array_equal(tuned["a"]["kernel"] == 0, params["a"]["kernel"] == 0)


@pytest.mark.parametrize("algorithm", [gmp, jaxsparse.ste, rigl])
def test_a_ramp_from_below_leaves_the_level_of_the_zeros(algorithm):
    pruned = jaxsparse.prune(PARAMS, 0.5)
    tx = algorithm([0, 0.2, 0.4, 0.8], {"freq": 1}, init_method="from_zeros")
    found = [masks(state)["kernel"] for _, state in run(with_sgd(tx), pruned, 3)]
    assert [mask.sum() for mask in found] == [200, 200, 200, 80]
    if algorithm is gmp:
        assert not any(mask[np.asarray(pruned["kernel"]) == 0].any() for mask in found)


@pytest.mark.parametrize("pattern", ["2:4", "2x2", "channel", "fan_in"])
def test_first_masks_must_have_the_pattern(pattern):
    level = 0.9 if pattern == "2x2" else 0.5  # where most blocks are empty by chance
    loose, fitting = (jaxsparse.prune(PARAMS, level, pattern=p) for p in ("unstructured", pattern))
    for method in "from_zeros", {"kernel": loose["kernel"] != 0}:
        with pytest.raises(ValueError, match=f"do not have pattern '{pattern}'"):
            sparsify(init_method=method, pattern=pattern).init(loose)
    tx = sparsify(init_method="from_zeros", pattern=pattern)
    np.testing.assert_array_equal(masks(tx.init(fitting))["kernel"], fitting["kernel"] != 0)


@pytest.mark.parametrize("pattern", ["unstructured", "2:4"])
def test_from_zeros_on_dense_weights_can_restore_but_not_train(pattern):
    tx = with_sgd(sparsify(init_method="from_zeros", pattern=pattern))
    tx.init(PARAMS)
    with pytest.raises(Exception, match="Load the pruned weights before"):
        run(tx, PARAMS, 1)
