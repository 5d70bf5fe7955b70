"""MX numerics against gfloat, selective gradients, and the three stages together."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    ENTRANCES,
    MX_ELEMENTS,
    assert_same_bits,
    like,
    masks,
    mlp,
    mx_reference,
    normal,
    run,
)

import jaxsparse
from jaxsparse import compress, selective_grad


def rounded(weight, format, name="kernel", **options):
    params = {name: jnp.asarray(weight)}
    return jaxsparse.apply_masks(params, compress(format, "*", **options).init(params))[0][name]


@pytest.mark.parametrize("format", MX_ELEMENTS)
def test_equals_gfloat_across_the_float32_range(format):
    rng = np.random.default_rng(0)
    scales = 2.0 ** np.arange(-152, 126)[None]
    smooth = rng.uniform(-4, 4, (45, 278)) * 2.0 ** -rng.integers(0, 20, (45, 278))
    ties = rng.integers(-1023, 1024, (45, 278)) / 256
    weight = np.concatenate([smooth * scales, ties * scales, np.zeros((45, 1))], 1).astype("f4")
    assert_same_bits(rounded(weight, format), mx_reference(weight, format))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("format", ["mx10", "mxfp8-e5m2", "mxint8"])
def test_narrow_weights_hold_the_grid(dtype, format):
    weight = normal((64, 8), dtype=dtype)
    np.testing.assert_array_equal(
        rounded(weight, format).astype("f4"), mx_reference(weight, format)
    )


def test_blocks_run_along_the_input_axis():
    weight = normal((20, 24))
    for name, options, axis in (
        ("weight", {}, 1),
        ("weight", {"axis": 0}, 0),
        ("w", {"axis": -1}, 1),
    ):
        actual = rounded(weight, "mxfp4", name, block_size=8, **options)
        np.testing.assert_array_equal(actual, mx_reference(weight, "mxfp4", axis, 8))


def test_the_scale_comes_from_the_floor_of_the_logarithm():
    assert rounded([[255.9], [16.0]], "mxfp4").tolist() == [[192.0], [16.0]]


def test_non_finite_values_pass_through_and_leave_the_scale_alone():
    actual = rounded([[np.inf], [np.nan], [-np.inf], [1.0], [0.3]], "mxfp4")
    np.testing.assert_array_equal(actual.ravel(), [np.inf, np.nan, -np.inf, 1.0, 0.25])


@pytest.mark.parametrize("entrance", ENTRANCES)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_small_updates_add_up(entrance, dtype):
    tx = optax.chain(compress("mxfp4", "*"), optax.sgd(1e-3))
    params, ones = {"kernel": jnp.ones((32, 2), dtype)}, {"kernel": jnp.ones((32, 2))}
    final, _ = run(tx, params, 450, entrance, lambda *_: ones)[-1]
    assert_same_bits(final, {"kernel": jnp.full((32, 2), 0.5, dtype)})


@pytest.mark.parametrize("threshold", [2.25, 1.0])
def test_outliers_train_and_the_rest_keep_their_bits(threshold):
    weight = np.array(normal((12, 20)))
    weight[0, 0] = -0.0
    trains = abs(weight) >= threshold * abs(weight).std(1, ddof=1, keepdims=True)
    tx = optax.chain(selective_grad(threshold=threshold), optax.adamw(0.1, weight_decay=0.5))
    for entrance in ENTRANCES:
        final, _ = run(tx, {"kernel": jnp.array(weight), "bias": jnp.ones(20)}, 3, entrance)[-1]
        moved = np.asarray(final["kernel"]).view("u4") != weight.view("u4")
        np.testing.assert_array_equal(moved, trains)
        assert (final["bias"] != 1).all()


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_all_stages_follow_the_formula(entrance):
    tx = optax.chain(
        jaxsparse.rigl(None, {"freq": 2}, pattern="2:4", param_filter="a.kernel"),
        jaxsparse.gmp([0.25, 0.5, 0.25], {"freq": 2}, param_filter="b.kernel"),
        selective_grad("a.kernel", lambda w: w > -0.5),
        selective_grad("b.kernel", lambda w: w < 0.5),
        compress("mxfp4", "a.kernel"),
        compress("mx8", "b.kernel"),
        optax.sgd(0.25),
    )
    params = mlp()
    history = run(tx, params, 6, entrance)
    for layer, format, sign in ("a", "mxfp4", 1), ("b", "mx8", -1):
        weight, residual, before = np.asarray(params[layer]["kernel"]), np.float32(0), True
        trainable = sign * weight > -0.5
        for step, (actual, state) in enumerate(history):
            mask = masks(state)[f"{layer}.kernel"]
            update = -0.25 * np.asarray(like(params, step)[layer]["kernel"]) * (step > 0) * before
            kept = np.where(mask, weight + residual + np.where(trainable, update, 0), 0)
            weight = mx_reference(kept, format)
            residual, before = kept - weight, mask
            np.testing.assert_array_equal(actual[layer]["kernel"], weight)
