"""`value_and_grad` on several devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import masks, normal
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxsparse

MASK = np.kron(np.array([[0, 0], [1, 0], [1, 1], [0, 1]], bool), np.ones((2, 4), bool))
SPARSITY = jaxsparse.static(init_method={"w": MASK}, pattern="2x4", layout="io")
BACKENDS = ["cpu", pytest.param("blocks", marks=pytest.mark.slow)]
PARAMS = {"w": normal(MASK.shape) * MASK}


def loss(params, x):
    return jnp.mean(jnp.sin(x @ params["w"]))


def check(run, sparse):
    """No kept weight reads the first input, so only a dense product minds a NaN there."""
    x, state = normal((8, 3, 8), 1), SPARSITY.init(PARAMS)
    expected, full = jax.value_and_grad(loss)(PARAMS, x)
    value, grads = run(PARAMS, state, x.at[..., 0].set(jnp.nan) if sparse else x)
    np.testing.assert_allclose(value, expected, atol=1e-6)
    np.testing.assert_allclose(grads["w"], full["w"] * masks(state)["w"], atol=1e-6)


def mesh(kind):
    return jax.make_mesh((4,), ("data",), (kind,))


def gradient(backend):
    return jaxsparse.value_and_grad(loss, SPARSITY, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_runs_sparse(kind, backend):
    def run(params, state, x):
        params, state = jax.device_put((params, state), NamedSharding(mesh(kind), P()))
        x = jax.device_put(x, NamedSharding(mesh(kind), P("data")))
        return jax.jit(gradient(backend))(params, state, x)

    check(run, sparse=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_inside_shard_map(backend):
    def mean_loss(params, x):
        return jax.lax.pmean(loss(params, x), "data")

    local = jaxsparse.value_and_grad(mean_loss, SPARSITY, backend=backend)
    specs = {"in_specs": (P(), P(), P("data")), "out_specs": P()}
    check(jax.jit(jax.shard_map(local, mesh=mesh(AxisType.Auto), **specs)), sparse=True)


def test_inside_pmap():
    def local(params, state, x):
        return jax.lax.pmean(gradient("cpu")(params, state, x), "data")

    check(jax.pmap(local, "data", in_axes=(None, None, 0), out_axes=None), sparse=True)


def test_a_mesh_that_only_in_shardings_shows_is_right():
    shardings = [NamedSharding(mesh(AxisType.Auto), spec) for spec in (P(), P(), P("data"))]
    check(jax.jit(gradient("cpu"), in_shardings=shardings), sparse=False)


def test_a_sharded_weight_stays_dense_and_is_right():
    def run(params, state, x):
        with jax.set_mesh(mesh(AxisType.Explicit)):
            params = jax.device_put(params, P(None, "data"))
            state, x = SPARSITY.init(params), jax.device_put(x, P())
            (row,) = jaxsparse.products(loss, SPARSITY, params, state, x, backend="cpu")
            assert (row.product, row.reason) == ("dense", "the weight is sharded")
            return jax.device_get(jax.jit(gradient("cpu"))(params, state, x))

    check(run, sparse=False)
