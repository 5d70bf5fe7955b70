import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import highest, sweep

from jaxsparse import topk_mask
from jaxsparse._core.compat import enable_x64

SPECIALS = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0]


def assert_top(scores, k):
    """Ties may go either way, so compare the chosen values with NumPy's sorted ones."""
    mask = np.asarray(jax.jit(topk_mask)(scores, k))
    values = np.asarray(scores)
    if jnp.issubdtype(values.dtype, jnp.floating):
        values = values.astype(np.float64)
        values = np.where(np.isnan(values), -np.inf, np.clip(values, -1e308, 1e308))
    assert mask.shape == values.shape
    np.testing.assert_array_equal(np.sort(values[mask]), np.sort(values.ravel())[values.size - k :])


@pytest.mark.parametrize("shape", [(), (0,), (1,), (13,), (1000,), (37, 53), (3, 4, 5, 6)])
@sweep("dtype", ["float32", "bfloat16", "float16"], "float32", "bfloat16")
def test_floats_match_numpy(shape, dtype):
    rng = np.random.default_rng(0)
    for _ in range(6):
        smooth = rng.normal(size=shape)
        wide = smooth * 10.0 ** rng.integers(-7, 4, shape)
        special = np.where(rng.random(shape) < 0.5, rng.choice(SPECIALS, shape), smooth)
        for values in smooth, wide, special, np.round(smooth), np.zeros(shape):
            for k in {0, smooth.size, *rng.integers(0, smooth.size + 1, 3).tolist()}:
                assert_top(jnp.asarray(values, dtype), k)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_integers_match_numpy(dtype):
    info = np.iinfo(dtype)
    values = np.random.default_rng(1).integers(info.min, info.max, 300, dtype, endpoint=True)
    values[:6] = [info.min, info.min, info.max, info.max, info.max - 1, 0]
    with enable_x64(info.bits == 64):
        for k in 0, 1, 2, 3, 150, 299, 300:
            assert_top(jnp.asarray(values), k)


@sweep("dtype", ["float32", "bfloat16"], "float32")
def test_a_misleading_sample_of_a_large_array_does_no_harm(dtype):
    values = np.random.default_rng(4).normal(size=2**19 + 5)
    is_sampled = np.arange(values.size) // 64 % 31 == 0
    for odd_ones in values, -100, 100, np.nan:
        for k in 1, 5000, values.size - 3:
            assert_top(jnp.asarray(np.where(is_sampled, odd_ones, values), dtype), k)


def test_float64_keeps_its_precision():
    with enable_x64(True):
        assert_top(1 + 1e-15 * jnp.asarray(np.random.default_rng(2).permutation(500)), 123)


@pytest.mark.slow
def test_count_past_float32_precision_is_exact():
    k = 2**24 + 1
    assert int(topk_mask(jnp.ones(2**24 + 7, jnp.bfloat16), k).sum()) == k


def test_ties_are_spread_evenly():
    mask = np.asarray(topk_mask(jnp.ones((64, 1024)), 6554))
    assert mask.sum(1).min() > 60 and mask.sum(1).max() < 150


def test_vmap_over_scores_and_k():
    scores, ks = np.random.default_rng(3).normal(size=(3, 50)), np.array([0, 7, 50])
    expected = [highest(row, k) for row, k in zip(scores, ks)]
    np.testing.assert_array_equal(jax.vmap(topk_mask)(scores, ks), expected)


@pytest.mark.parametrize("k", [-1, 5, 1.5, 2**40])
def test_bad_k(k):
    with pytest.raises(ValueError, match="k: got"):
        topk_mask(jnp.ones(4), k)
