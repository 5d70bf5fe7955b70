"""Products that are recomputed from the stored weights equal the program as written."""

import chex
import jax
import jax.numpy as jnp
import pytest
from helpers import like, normal

import jaxsparse
from jaxsparse._tracing.interpreter import interpret
from jaxsparse._tracing.products import products_in


@jax.custom_vjp
def doubled_gradient(x, w):
    return x @ w


doubled_gradient.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (2 * g @ r[1].T, 2 * r[0].T @ g))


def scanned(w, x, **options):
    def layer(x, w):
        return jax.checkpoint(lambda x, w: jnp.tanh(x @ w))(x, w), x.sum()

    x, sums = jax.lax.scan(layer, x, w, **options)
    return x + sums[0]


def convolve(w, x, letters="HWIO", padding="SAME", strides=(2, 1), **options):
    numbers = ("NHWC", letters, "NCHW")
    return jax.lax.conv_general_dilated(x, w, strides, padding, None, None, numbers, **options)


# name: (function of a weight and an input, their shapes, the layout)
CASES = {
    "dense": (lambda w, x: x @ w, (4, 6), (2, 3, 4), "io"),
    "on_the_left": (lambda w, x: w @ x, (6, 4), (4, 3), "oi"),
    "transposed": (lambda w, x: x @ jax.jit(jnp.transpose)(w), (6, 4), (3, 4), "oi"),
    "gemma": (lambda w, x: jnp.einsum("td,ndh->thn", x, w), (2, 4, 3), (5, 4), "oio"),
    "two_inputs": (lambda w, x: jnp.einsum("tba,aob->to", x, w), (2, 4, 3), (5, 3, 2), "ioi"),
    "experts": (lambda w, x: jnp.einsum("tei,ieo->teo", x, w), (4, 2, 3), (5, 2, 4), "iso"),
    "split_heads": (
        lambda w, x: jnp.einsum("ti,ihs->tsh", x, w.reshape(4, 2, 3)),
        *((4, 6), (5, 4), "io"),
    ),
    "merged": (lambda w, x: x @ w.swapaxes(0, 1).reshape(6, 4), (2, 3, 4), (5, 6), "iio"),
    "scan": (scanned, (3, 4, 4), (5, 4), "sio"),
    "reversed": (lambda w, x: scanned(w, x, reverse=True), (3, 4, 4), (5, 4), "sio"),
    "maxtext": (lambda w, x: scanned(jnp.moveaxis(w, 1, 0), x), (4, 3, 4), (5, 4), "iso"),
    "grid": (lambda w, x: scanned(w.reshape(6, 4, 4), x), (2, 3, 4, 4), (5, 4), "ssio"),
    "indexed": (lambda w, x: x @ w[2] @ w[0], (3, 4, 4), (5, 4), "sio"),
    "fori": (
        lambda w, x: jax.lax.fori_loop(0, 3, lambda i, x: x @ w[i], x),
        *((3, 4, 4), (5, 4), "sio"),
    ),
    "recurrent": (
        lambda w, x: jax.lax.scan(lambda h, x: (jnp.tanh(w @ h + x), h), x[0], x)[1],
        *((4, 4), (5, 4), "oi"),
    ),
    "cond": (
        lambda w, x: jax.lax.cond(x[0, 0] < 9, lambda: x @ w, lambda: x),
        *((4, 4), (5, 4), "io"),
    ),
    "custom_vjp": (lambda w, x: doubled_gradient(x, w), (4, 6), (5, 4), "io"),
    "convolution": (convolve, (3, 2, 4, 6), (2, 5, 5, 4), "wwio"),
    "torch_convolution": (lambda w, x: convolve(w, x, "OIHW"), (6, 4, 3, 2), (2, 5, 5, 4), "oiww"),
    "grouped": (
        lambda w, x: convolve(w, x, feature_group_count=2),
        *((3, 2, 2, 6), (2, 5, 5, 4), "wwio"),
    ),
    "pointwise": (lambda w, x: convolve(w, x, strides=(1, 1)), (1, 1, 4, 6), (2, 5, 3, 4), "wwio"),
}


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_products_from_the_stored_weight(case, flatten):
    function, weight_shape, input_shape, letters = CASES[case]
    params, x, seen = {"p": normal(weight_shape)}, normal(input_shape, 1), []

    def model(params, x):
        return function(params["p"], x)

    def recomputed(params, x):
        def handler(operation):
            for product in products_in(operation):
                seen.append(product.weight.intact)
                matrices = product.layout.to_matrices(params["p"])[product.layers()]
                matrices = jnp.concatenate(jnp.split(matrices, product.feature_groups, -1))
                return [product.result(product.rows() @ matrices)]

        return interpret(model, handler, ["p"], flatten=flatten)(params, x)

    def with_gradients(function):
        y, pull_back = jax.vjp(function, params, x)
        return y, pull_back(like(y, 2))

    assert jaxsparse.layouts(model, params, x) == {"p": letters}
    chex.assert_trees_all_close(jax.jit(recomputed)(params, x), model(params, x), atol=1e-4)
    assert seen and all(seen)
    if not flatten:
        results = jax.jit(lambda: (with_gradients(recomputed), with_gradients(model)))()
        chex.assert_trees_all_close(*results, atol=1e-3)


@pytest.mark.parametrize(
    ("function", "shape", "letters"),
    [
        (lambda w, x: x @ (2 * w.astype("bfloat16")), (4, 6), "io"),
        (lambda w, x: [x @ part.T for part in jnp.split(w, 3)], (12, 4), "oi"),
        (lambda w, x: x @ jax.lax.stop_gradient(w)[:, :3], (4, 6), "io"),
        (lambda w, x: x @ w.T + w[jnp.arange(5)].sum(), (7, 4), "eo"),
        (lambda w, x: jnp.einsum("ti,tio->to", x, w[jnp.arange(5) % 3]), (3, 4, 6), "sio"),
        (lambda w, x: jax.lax.ragged_dot(x, w, jnp.array([1, 2, 2])), (3, 4, 6), "sio"),
        (lambda w, x: jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ w, x), (4, 4), "io"),
        (lambda w, x: x @ ((w - w.mean(0, keepdims=True)) / w.std()).clip(-1, 1), (4, 6), "io"),
        (lambda w, x: x @ (w + jax.lax.stop_gradient(jnp.round(w) - w)), (4, 6), "io"),
        (lambda w, x: (x + w) @ x.T, (5, 4), None),
        (lambda w, x: x @ w.reshape(4, 6), (6, 4), None),
    ],
)
def test_layouts_of_other_uses(function, shape, letters):
    params, x = {"p": jax.ShapeDtypeStruct(shape, "f4")}, jax.ShapeDtypeStruct((5, 4), "f4")
    assert jaxsparse.layouts(lambda p, x: function(p["p"], x), params, x).get("p") == letters


def test_a_weight_merged_with_lora_factors():
    params = {"p": normal((6, 4)), "a": normal((6, 2)), "b": normal((2, 4))}
    found = jaxsparse.layouts(lambda p, x: (p["p"] + p["a"] @ p["b"] / 2) @ x, params, normal((4,)))
    assert found["p"] == "oi"
