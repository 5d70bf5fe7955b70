import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal

import jaxsparse
from jaxsparse import run_sparse, to_sparse


def linen(dtype=None):
    model = nn.Sequential(
        [nn.Dense(20, dtype=dtype), nn.relu, nn.LayerNorm(), nn.Dense(30, dtype=dtype)]
    )
    return model.init(jax.random.key(0), jnp.ones((1, 10))), model.apply


def equinox():
    params, rest = eqx.partition(eqx.nn.MLP(10, 30, 20, 1, key=jax.random.key(0)), eqx.is_array)
    return params, lambda params, x: jax.vmap(jax.vmap(eqx.combine(params, rest)))(x)


def plain():
    params = {"w": normal((10, 20)), "out": {"weight": normal((30, 20))}}
    return (
        params,
        lambda p, x: (
            jax.jit(jnp.einsum, static_argnums=0)("bti,io->bto", x, p["w"]) @ p["out"]["weight"].T
        ),
    )


@pytest.mark.parametrize(
    ("make", "tolerance"),
    [(linen, 1e-5), (equinox, 1e-5), (plain, 1e-5), (lambda: linen(jnp.bfloat16), 0.05)],
)
def test_products_are_sparse_and_equal_the_dense_result(make, tolerance):
    params, forward = make()
    params, x = jaxsparse.prune(params, 0.8), normal((3, 4, 10))
    sparse = to_sparse(params)
    actual, expected = jax.jit(run_sparse(forward))(sparse, x), forward(params, x)
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual.astype("f4"), expected.astype("f4"), atol=tolerance)
    program = str(jax.make_jaxpr(run_sparse(forward))(sparse, x))
    assert program.count("bcsr_dot_general") == 2 and "todense" not in program


@pytest.mark.parametrize(
    ("density", "batch"),
    [(0.0, 3), (0.01, 1), (0.3, 0), (0.3, 200), (1.0, 5), (np.linspace(0, 1, 50) ** 4, 129)],
)
def test_any_density_and_batch_equal_numpy(density, batch):
    kept = np.random.default_rng(0).random((64, 50)) < density
    weight, x = np.where(kept, normal((64, 50)), 0), normal((batch, 64), 1)
    sparse = to_sparse({"w": jnp.asarray(weight)}, min_sparsity=0)
    np.testing.assert_array_equal(sparse["w"].matrix.todense(), weight.T)

    forward = jax.jit(run_sparse(lambda p, x: x @ p["w"]))
    y, pull_back = jax.vjp(lambda x: forward(sparse, x), x)
    np.testing.assert_allclose(y, np.asarray(x) @ weight, atol=1e-4)
    np.testing.assert_allclose(pull_back(y)[0], np.asarray(y) @ weight.T, atol=1e-3)


def test_other_uses_get_the_dense_weight():
    def forward(p, x):
        return {"tied": x @ p["w"].T, "row": p["w"][2], "itself": p["w"]}

    params, x = jaxsparse.prune({"w": normal((10, 20))}, 0.9), normal((3, 20))
    with pytest.warns(UserWarning, match="nothing runs sparse"):
        results = run_sparse(forward)(to_sparse(params), x)
    for key, value in results.items():
        np.testing.assert_allclose(value, forward(params, x)[key], atol=1e-6)


def test_converted_weights_can_be_saved_and_reported(tmp_path):
    params = jaxsparse.prune({"w": normal((10, 20))}, 0.9)
    jaxsparse.save(tmp_path / "model", to_sparse(params))
    np.testing.assert_array_equal(jaxsparse.load(tmp_path / "model")["w"], params["w"])
    assert jaxsparse.report(to_sparse(params)).rows == jaxsparse.report(params).rows


def test_a_dense_model_is_refused():
    with pytest.raises(ValueError, match=r"min_sparsity: .*Prune first"):
        to_sparse({"w": normal((10, 20))})
