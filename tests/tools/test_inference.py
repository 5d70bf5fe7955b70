import equinox as eqx
import flax.linen as nn
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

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


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return x + nn.MultiHeadDotProductAttention(2)(x), None


def scanned_attention():
    options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
    model = nn.scan(nn.remat(Attention), **options)()
    params = jax.jit(model.init)(jax.random.key(0), jnp.ones((1, 1, 10)))
    return params, lambda params, x: model.apply(params, x)[0]


def branches():
    def forward(p, x):
        x = jax.lax.while_loop(lambda x: x.max() > 1, lambda x: jnp.tanh(x @ p["loop"]["w"]), x)
        x = jax.lax.cond(x.sum() > 0, lambda: x @ p["w"], lambda: jnp.sin(x) @ p["w"])
        return nn.Conv(5, (1,), use_bias=False).apply({"params": p["conv"]}, x)

    conv = {"kernel": normal((1, 20, 5))}
    return {"loop": {"w": normal((10, 10))}, "w": normal((10, 20)), "conv": conv}, forward


def assert_nothing_is_made_dense(compiled):
    assert "callback" in compiled.as_text() and "scatter" not in compiled.as_text()


@pytest.mark.parametrize(
    ("make", "tolerance"),
    [
        *[(make, 1e-5) for make in (linen, plain, branches)],
        (lambda: linen(jnp.bfloat16), 0.05),
        pytest.param(equinox, 1e-5, marks=pytest.mark.slow),
        pytest.param(scanned_attention, 1e-5, marks=pytest.mark.slow),
    ],
)
def test_products_are_sparse_and_equal_the_dense_result(make, tolerance):
    params, forward = make()
    params, x = jaxsparse.prune(params, 0.8), normal((3, 4, 10))
    sparse = to_sparse(params)
    compiled = jax.jit(run_sparse(forward)).lower(sparse, x).compile()
    actual, expected = compiled(sparse, x), jax.jit(forward)(params, x)
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual.astype("f4"), expected.astype("f4"), atol=tolerance)
    assert_nothing_is_made_dense(compiled)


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
    with pytest.warns(UserWarning, match=r"makes 'w' dense on every call.*layout="):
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


def test_gpt2s_matrices_are_not_taken_the_wrong_way_round():
    """They are called `weight`, as PyTorch's are, but have their inputs first."""
    shapes = {"c_attn": (10, 30), "c_proj": (10, 10)}
    params = {n: {"weight": normal(s), "bias": normal(s[1:])} for n, s in shapes.items()}
    params = jaxsparse.prune(params, 0.8)
    with pytest.raises(ValueError, match=r"layout: .*'c_proj.weight'"):
        to_sparse(params)
    matrix = to_sparse(params, layout="io")["c_proj"]["weight"].matrix
    np.testing.assert_array_equal(matrix.todense(), params["c_proj"]["weight"].T)


@pytest.mark.slow
def test_a_layout_sets_the_sides_of_the_matrix():
    params, x = jaxsparse.prune({"weight": normal((1030, 2050))}, 0.9), normal((2, 1030))

    def forward(p, x):
        return x @ p["weight"]

    sparse = to_sparse(params, layout=jaxsparse.layouts(forward, params, x))
    np.testing.assert_array_equal(sparse["weight"].matrix.todense(), params["weight"].T)
    np.testing.assert_allclose(
        jax.jit(run_sparse(forward))(sparse, x), forward(params, x), atol=1e-3
    )
    stored = sum(leaf.nbytes for leaf in jax.tree.leaves(sparse))
    assert stored < 6.5 * np.count_nonzero(params["weight"])


@pytest.mark.parametrize("narrow", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_a_narrowing_cast_rounds_the_weights(narrow):
    def forward(p, x):
        return x @ p["w"].astype(narrow).astype(jnp.float32)

    params, x = jaxsparse.prune({"w": normal((40, 20))}, 0.8), normal((3, 40))
    assert np.abs(forward(params, x) - x @ params["w"]).max() > 0.05
    actual = jax.jit(run_sparse(forward))(to_sparse(params), x)
    np.testing.assert_allclose(actual, forward(params, x), atol=1e-5)


@pytest.mark.parametrize(("batch", "out"), [(256, None), (256, P(None, "x")), (6, P(None, "x"))])
def test_explicit_shardings_are_kept(batch, out):
    def forward(p, x):
        return jnp.einsum("bi,io->bo", x, p["w"], out_sharding=out)

    params, x = jaxsparse.prune({"w": normal((10, 20))}, 0.8), normal((batch, 10))
    sparse = to_sparse(params)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (AxisType.Explicit,))):
        x = jax.device_put(x, P() if batch % 4 else P("x"))
        actual, expected = jax.jit(run_sparse(forward))(sparse, x), jax.jit(forward)(params, x)
    assert actual.sharding.is_equivalent_to(expected.sharding, 2)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.slow
def test_export_vmap_and_eager_calls_give_the_same_result():
    def forward(p, x):
        return x @ p["w"][1] @ p["w"][0]

    params, x = jaxsparse.prune({"w": normal((3, 9, 9))}, 0.8, layout="sio"), normal((4, 9))
    run = jax.tree_util.Partial(run_sparse(forward), to_sparse(params, layout="sio"))
    for variant in run, jax.jit(jax.vmap(run)), jax.export.export(jax.jit(run))(x).call:
        np.testing.assert_allclose(variant(x), forward(params, x), atol=1e-5)
