"""`quantize`, with and without data."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from test_calibrated_pruning import HELD_OUT, PRODUCTS, correlated, error, linear, normal

import jaxsparse

FORMATS = ["mxfp4", "mxfp8", "mxfp8-e5m2", "mxfp6-e2m3", "mxfp6-e3m2", "mx8-e3m4", "mxint8", "mx10"]
PARAMS = {"kernel": normal(1, 40, 24) ** 3, "bias": normal(2, 24)}  # the last block is short
DATA = [correlated(3, 512, 40)]


def rounded(params, format, **options):
    """As `compress` leaves them."""
    state = jaxsparse.compress(format, "kernel", **options).init(params)
    return jaxsparse.apply_masks(params, state)[0]


def test_each_block_has_the_best_of_all_scales():
    weights = normal(1, 32, 200) * np.exp(4 * normal(2, 1, 200))
    magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def errors(scale):
        return np.sum(np.min((np.abs(weights)[..., None] - scale * magnitudes) ** 2, -1), 0)

    least = np.min([errors(2.0**exponent) for exponent in range(-25, 25)], axis=0)
    result = jaxsparse.quantize({"kernel": weights}, "mxfp4")["kernel"]
    assert np.mean(np.sum((result - weights) ** 2, axis=0) / least) < 1.002
    plain = rounded({"kernel": weights}, "mxfp4")["kernel"]
    assert np.mean(np.sum((plain - weights) ** 2, axis=0) / least) > 1.03


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        ("mxfp8", "bfloat16"),
        ("mxfp4", "float16"),
        *(pytest.param(format, "float32", marks=pytest.mark.slow) for format in FORMATS),
    ],
)
def test_zeros_stay_and_compress_changes_nothing(format, dtype):
    sizes = np.logspace(-7.5, 4.8, 24)[None] if dtype == "float16" else np.logspace(-30, 30, 24)
    kept = normal(5, 40, 24) > 0
    kernel = np.tanh(3 * normal(4, 40, 24)) * sizes * kept
    params = {"kernel": jnp.asarray(kernel, dtype)}
    for calibration in {}, {"model": lambda p, x: 1e-9 * x @ p["kernel"], "data": DATA}:
        result = jaxsparse.quantize(params, format, **calibration)["kernel"]
        assert result.dtype == dtype
        assert not np.asarray(result)[~kept].any()
        assert np.abs((np.float64(result) - kernel) / sizes)[:, 6:].max() < 0.7
        np.testing.assert_array_equal(rounded({"kernel": result}, format)["kernel"], result)


def test_data_lowers_the_error_on_unseen_data():
    x = correlated(4, 512, 40)
    with_data = jaxsparse.quantize(PARAMS, "mxfp4", model=linear, data=DATA)
    without = jaxsparse.quantize(PARAMS, "mxfp4")
    assert error(linear, PARAMS, with_data, x) < 0.6 * error(linear, PARAMS, without, x)
    assert with_data["bias"] is without["bias"] is PARAMS["bias"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", PRODUCTS)
def test_blocks_run_along_the_inputs_of_any_product(kind):
    model, shape, _ = PRODUCTS[kind]
    params, x = {"kernel": normal(1, *shape) ** 3}, HELD_OUT.reshape(-1, 8, 16)
    options = {"block_size": 6, "layout": jaxsparse.layouts(model, params, x)}
    result = jaxsparse.quantize(params, "mxfp4", model=model, data=[x], block_size=6)
    np.testing.assert_array_equal(rounded(result, "mxfp4", **options)["kernel"], result["kernel"])
    without = jaxsparse.quantize(params, "mxfp4", **options)
    assert error(model, params, result, x) < 0.9 * error(model, params, without, x)


def test_the_result_fine_tunes_on_its_grid_and_in_its_pattern():
    pruned = jaxsparse.prune(PARAMS, pattern="2:4")
    start = jaxsparse.quantize(pruned, "mxfp4", model=linear, data=DATA)
    tx = optax.chain(
        jaxsparse.sparsify(pattern="2:4", init_method="from_zeros"),
        jaxsparse.compress("mxfp4", "kernel"),
        optax.adam(0.05),
    )

    def loss(params):
        return jnp.mean((linear(params, DATA[0]) - linear(PARAMS, DATA[0])) ** 2)

    @jax.jit
    def step(params, state):
        updates, state = tx.update(jax.grad(loss)(params), state, params)
        return jaxsparse.apply_updates(params, updates, state)

    params, state = start, tx.init(start)
    for _ in range(30):
        params, state = step(params, state)
    assert loss(params) < 0.9 * loss(start)
    assert not np.asarray(params["kernel"])[np.asarray(pruned["kernel"]) == 0].any()


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        (PARAMS, {"format": "int4"}, "format: unknown value 'int4'"),
        (PARAMS, {"data": DATA}, "model: is missing"),
        (PARAMS, {"param_filter": "kernal"}, "param_filter: 'kernal' selects no parameter"),
        ({"kernel": jnp.ones((4, 4), "float8_e5m2")}, {}, "'kernel' is float8_e5m2"),
        ({"proj": np.ones((4, 4), "f")}, {}, "layout: is not given"),
        (
            {"kernel": PARAMS["kernel"] * np.nan},
            {"model": linear, "data": DATA},
            "'kernel' holds NaN",
        ),
    ],
)
def test_bad_input(params, options, message):
    with pytest.raises(ValueError, match=message):
        jaxsparse.quantize(params, **{"format": "mxfp4"} | options)
