"""`flops` against counts by hand, XLA's own count, and those that Evci et al. publish."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal

import jaxsparse
from jaxsparse import flops

X = jnp.ones((5, 8))
STACK = jnp.stack([jnp.eye(8), jnp.ones((8, 8)), jnp.zeros((8, 8))])  # 8, 64 and 0 weights
WEIGHT = 2 * 5  # the FLOPs of one weight


def scanned(params, x):
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["stack"])[0]


def recurrent(params, x):
    def step(_, carry):
        return jax.lax.fori_loop(0, 2, lambda _, x: x @ params["w"], carry[0]), carry[1] + x.sum()

    return jax.lax.fori_loop(0, 3, step, (x, 0))


@jax.custom_vjp
def custom(x, w):
    return x @ w


custom.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, saved[0].T @ g))
layer = jax.jit(lambda x, w: x @ w)


@pytest.mark.parametrize(
    ("function", "dense", "sparse"),
    [
        (lambda p, x: p["w"].T.astype(jnp.bfloat16) @ x.T, 64, 8),
        (lambda p, x: layer(layer(x, p["w"]), p["w"]), 128, 16),
        (lambda p, x: jax.checkpoint(custom)(x, p["w"]), 64, 8),
        (scanned, 192, 72),
        (recurrent, 6 * 64, 6 * 8),
        (lambda p, x: x @ p["stack"][0] @ p["stack"][2], 128, 8),
        (lambda p, x: jnp.einsum("ti,eio->eto", x, p["stack"]), 192, 72),
        (lambda p, x: jax.lax.ragged_dot(x, p["stack"], jnp.array([2, 2, 1])), 64, 24),
        (lambda p, x: jax.lax.cond(x.any(), lambda: x @ p["w"], lambda: scanned(p, x)), 192, 72),
        (lambda p, x: x @ (p["w"] + 1), 64, 64),
        (lambda p, x: (x @ p["w"]) @ x.T, 64 + 40, 8 + 40),
        (lambda p, x: p["w"][jnp.arange(3)], 0, 0),
    ],
)
def test_counts_by_hand(function, dense, sparse):
    cost = flops(function, {"w": jnp.eye(8), "stack": STACK}, X)
    assert (cost.dense, cost.sparse) == (WEIGHT * dense, WEIGHT * sparse)
    assert f"{cost.sparse:,}" in str(cost).splitlines()[-1]


def test_a_loop_of_unknown_length_is_refused():
    def loop(w, x):
        return jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ w, x)

    with pytest.raises(ValueError, match="products inside while"):
        flops(loop, jnp.eye(8), X)


@pytest.mark.parametrize(
    "module",
    [
        nn.Conv(6, (3, 2), (2, 1), "VALID", feature_group_count=2, use_bias=False),
        nn.Conv(4, 3, padding="VALID", kernel_dilation=2, use_bias=False),
        nn.ConvTranspose(3, (2, 2), (2, 2), use_bias=False),
        nn.DenseGeneral((3, 5), axis=(-2, -1), use_bias=False),
    ],
)
def test_against_xla(module):
    x = jax.ShapeDtypeStruct((2, 9, 8, 4), jnp.float32)
    params = jax.eval_shape(module.init, jax.random.key(0), x)
    expected = jax.jit(module.apply).lower(params, x).cost_analysis()["flops"]
    assert flops(module.apply, params, x).dense == expected


def conv(x, features, window=1, stride=1, groups=1):
    y = nn.Conv(features, (window, window), stride, feature_group_count=groups, use_bias=False)(x)
    return nn.relu(y)


class ResNet50(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(conv(x, 64, 7, 2), (3, 3), (2, 2), "SAME")
        for width, blocks in zip([64, 128, 256, 512], [3, 4, 6, 3]):
            for block in range(blocks):
                stride = 2 if block == 0 and width > 64 else 1
                y = conv(conv(conv(x, width), width, 3, stride), 4 * width)
                x = y + (x if block else conv(x, 4 * width, 1, stride))
        return nn.Dense(1000)(x.mean((1, 2)))


class MobileNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = conv(x, 32, 3, 2)
        for width in [64, 128, 128, 256, 256, *[512] * 6, 1024, 1024]:
            stride = 2 if x.shape[-1] < width != 64 else 1
            x = conv(conv(x, x.shape[-1], 3, stride, groups=x.shape[-1]), width)
        return nn.Dense(1000)(x.mean((1, 2)))


IMAGE = jax.ShapeDtypeStruct((1, 224, 224, 3), jnp.float32)


# The published figures are in the README of google-research/rigl, and in its notebook
# MobileNet_Counting. They count some additions too, which makes MobileNet's 0.4% more.
@pytest.mark.parametrize(("model", "published"), [(ResNet50(), 8.2e9), (MobileNet(), 1141.5e6)])
def test_dense_models_of_evci_et_al(model, published):
    params = jax.eval_shape(model.init, jax.random.key(0), IMAGE)
    assert flops(model.apply, params, IMAGE).dense == pytest.approx(published, rel=0.005)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "distribution", "level", "share"),
    [
        (ResNet50(), "erk", 0.8, 0.42),
        (ResNet50(), "uniform", 0.9, 0.13),
        (MobileNet(), "erk", 0.9, 334.1 / 1141.5),
        (MobileNet(), "uniform", 0.75, 330.8 / 1141.5),
    ],
)
def test_sparse_models_of_evci_et_al(model, distribution, level, share):
    def takes(name, weight):
        """Depthwise convolutions stay dense, and under uniform so does the first layer."""
        is_matrix = weight.ndim > 1 and weight.shape[-2] > 1
        return is_matrix and (distribution == "erk" or name != "Conv_0.kernel")

    shapes = jax.eval_shape(model.init, jax.random.key(0), IMAGE)
    params = jax.tree.map(lambda leaf: np.ones(leaf.shape, np.float32), shapes)
    pruned = jaxsparse.prune(params, level, distribution=distribution, param_filter=takes)
    cost = flops(model.apply, pruned, IMAGE)
    assert cost.sparse / cost.dense == pytest.approx(share, abs=0.007)


def test_rows_name_the_parameters():
    params = {"b": normal((4, 2)), "a": normal((8, 4)).at[0].set(0), "unused": jnp.eye(2)}
    rows = flops(lambda p, x: (x @ p["a"] @ p["b"]).T @ x, params, X).rows
    assert rows == [
        ("a", (8, 4), 320, 280),
        ("b", (4, 2), 80, 80),
        ("(other products)", None, 160, 160),
    ]
