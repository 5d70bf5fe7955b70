"""Which products of which models run sparse, and that the others are still right."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import flat, masks, normal

import jaxsparse

X = normal((2, 5, 8), 7)


class Block(nn.Module):
    dtype: object = None

    @nn.compact
    def __call__(self, x, _=None):
        x += nn.MultiHeadDotProductAttention(2, dtype=self.dtype)(x)
        return x + nn.Conv(8, (1,), dtype=self.dtype)(x), None


def linen(module):
    return jax.jit(module.init)(jax.random.key(0), X), lambda p: module.apply(p, X)[0]


def scanned():
    options = {"variable_axes": {"params": 1}, "split_rngs": {"params": True}, "length": 2}
    return linen(nn.scan(nn.remat(Block), **options)())


def nnx_model():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    graph, params = nnx.split(nnx.Linear(8, 6, rngs=nnx.Rngs(0)))
    return params, lambda p: nnx.merge(graph, p)(X)


def equinox():
    params, rest = eqx.partition(eqx.nn.MLP(8, 3, 12, 1, key=jax.random.key(0)), eqx.is_array)
    return params, lambda p: jax.vmap(jax.vmap(eqx.combine(p, rest)))(X)


def plain(shape, function):
    return lambda: ({"w": normal(shape) / 2}, lambda p: function(p["w"]))


@jax.custom_vjp
def with_own_gradient(w):
    return X @ w


with_own_gradient.defvjp(lambda w: (X @ w, None), lambda _, dy: (3 * X[0].T @ dy[0],))


def recurrent(w):
    return jax.lax.scan(lambda h, x: (jnp.tanh(h @ w) + x, None), X[0], X)[0]


def branch(w):
    return jax.lax.cond(X.sum() > 0, lambda: X @ w, lambda: 2 * X @ w + w[0, 0])


def convolution(w):
    return jax.lax.conv_general_dilated(X, w, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))


MODELS = {
    "attention": (lambda: linen(Block()), "cpu"),
    "nnx": (nnx_model, "cpu"),
    "equinox": (equinox, "cpu"),
    "einsum": (plain((3, 8, 4), lambda w: jnp.einsum("btd,ndh->hbnt", X, w)), "cpu"),
    "experts": (plain((8, 2, 6), lambda w: jnp.einsum("etd,deh->eth", X, w)), "cpu"),
    "unrolled stack": (plain((2, 8, 8), lambda w: X @ w[1] @ w[0]), "cpu"),
    "used both ways": (plain((8, 6), lambda w: jnp.tanh(X @ w) @ w.T), "cpu"),
    "times itself": (plain((8, 8), lambda w: w @ w), "cpu"),
    "tied to a look-up": (plain((9, 8), lambda w: (w[jnp.array([1, 4])] + 1) @ w.T), "cpu"),
    "penalised": (plain((8, 6), lambda w: X @ w + w.sum()), "cpu"),
    "recurrent": (plain((8, 8), recurrent), "cpu"),
    "cond": (plain((8, 6), branch), "cpu"),
    "scaled": (plain((8, 6), lambda w: X @ (2 * w)), "dense"),
    "window": (plain((3, 8, 4), convolution), "dense"),
    "custom_vjp": (plain((8, 6), with_own_gradient), "dense"),
    "no product": (plain((8, 6), jnp.exp), "dense"),
}


def check(make, product, tolerance=1e-5):
    params, forward = make()

    def loss(params):
        return jnp.mean(jnp.sin(forward(params).astype(jnp.float32)))

    layout = dict(jaxsparse.layouts(loss, params))
    chosen = list(layout) or "w"
    sparsity = jaxsparse.static(0.6, param_filter=chosen, layout=layout or None)
    params, state = jaxsparse.apply_masks(params, sparsity.init(params))
    rows = jaxsparse.products(loss, sparsity, params, state, backend="cpu")
    assert {row.product for row in rows} == {product}, rows
    assert {row.name for row in rows} == set(masks(state))

    gradient = jax.jit(jaxsparse.value_and_grad(loss, sparsity, backend="cpu")).trace(params, state)
    assert ("jaxsparse_cpu_kernel" in str(gradient.jaxpr)) == (product == "cpu")
    value, grads = gradient.lower().compile()(params, state)
    expected_value, expected = jax.jit(jax.value_and_grad(loss))(params)
    np.testing.assert_allclose(value, expected_value, atol=tolerance)
    for (name, grad), full in zip(flat(grads).items(), flat(expected).values()):
        kept = masks(state).get(name.removeprefix("params.").removesuffix(".value"), True)
        np.testing.assert_allclose(grad, full * kept, atol=tolerance, err_msg=name)


QUICK = ("einsum", "experts", "tied to a look-up", "recurrent", "custom_vjp")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in MODELS]
)
def test_gradients_are_exact_at_kept_weights_and_zero_elsewhere(name):
    check(*MODELS[name])


@pytest.mark.slow
def test_attention_inside_scan_and_remat():
    check(scanned, "cpu")


@pytest.mark.slow
def test_mixed_precision():
    check(lambda: linen(Block(jnp.bfloat16)), "cpu", 0.01)


def test_products_prints_each_weight_with_its_reason():
    shapes = {"large": (1024, 1024), "small": (1024, 8), "full": (1024, 512)}
    params, x = (
        {name: {"kernel": jnp.ones(shape)} for name, shape in shapes.items()},
        jnp.ones((512, 1024)),
    )
    sparsity = jaxsparse.group({"full.*": jaxsparse.static(0.5), "*": jaxsparse.static(0.95)})
    state = sparsity.init(params)

    def loss(params, x):
        return sum(jnp.sum(x @ layer["kernel"]) for layer in params.values())

    assert "not zero yet" in str(jaxsparse.products(loss, sparsity, params, state, x))
    lines = str(
        jaxsparse.products(loss, sparsity, *jaxsparse.apply_masks(params, state), x)
    ).splitlines()
    assert [line.split()[:5] for line in lines[1:]] == [
        ["full.kernel", "dense", "50.0%", "sparse", "is"],
        ["large.kernel", "cpu", "95.0%", "sparse", "is"],
        ["small.kernel", "dense", "95.0%", "dense", "is"],
    ]


def test_an_unfiltered_equinox_model_gets_equinoxs_own_gradient():
    def loss(model, x, scale=1.0):
        return scale * jax.vmap(model)(x).sum()

    model, x = eqx.nn.MLP(8, 4, 16, 1, key=jax.random.key(0)), normal((4, 8))
    sparsity = jaxsparse.ste(0.5, layout=jaxsparse.layouts(loss, model, x, scale=2.0))
    model, state = jaxsparse.apply_masks(model, sparsity.init(model))
    _, grads = jaxsparse.value_and_grad(loss, sparsity, backend="cpu")(model, state, x)
    assert eqx.tree_equal(grads, eqx.filter_grad(loss)(model, x), atol=1e-5)
    assert len(jaxsparse.products(loss, sparsity, model, state, x)) == 2
