"""Each back end against NumPy in float64, through `value_and_grad`."""

import os
import pathlib
import subprocess
import sys

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_bits, normal

import jaxsparse

BLOCKS = {"cpu": (1, 1), "blocks": (4, 8), "tpu": (128, 256)}


def random_mask(backend, grid, density, seed=0):
    """Its rows and its columns are uneven, and one of each is empty if there are three."""
    rng = np.random.default_rng(seed)
    kept = rng.random(grid) < density * rng.exponential(size=(grid[0], 1)) * rng.exponential(
        size=grid[1]
    )
    kept[2:3], kept[:, 2:3] = False, False
    return np.kron(kept | (density == 1), np.ones(BLOCKS[backend], bool))


def product(backend, mask, layout="io"):
    """`(x, weight, dy) -> (y, dx, dweight)`, for a weight that is stored in `layout`."""
    turn = jnp.transpose if layout == "oi" else jnp.asarray
    pattern = "unstructured" if backend == "cpu" else "{}x{}".format(*BLOCKS[backend])
    sparsity = jaxsparse.static(init_method={"w": turn(mask)}, pattern=pattern, layout=layout)
    state = sparsity.init({"w": turn(np.zeros(mask.shape, np.float32))})

    def loss(params, dy):
        y = params["x"] @ turn(params["w"])
        return jnp.sum(y * dy), y

    @jax.jit
    def run(x, weight, dy):
        gradient = jaxsparse.value_and_grad(loss, sparsity, has_aux=True, backend=backend)
        (_, y), grads = gradient({"x": x, "w": turn(weight)}, state, dy)
        return y, grads["x"], turn(grads["w"])

    return run


def operands(mask, tokens, dtype=jnp.float32):
    x, dy = normal((tokens, mask.shape[0]), 1, dtype), normal((tokens, mask.shape[1]), 2, dtype)
    return x, jnp.asarray(np.where(mask, normal(mask.shape, 3), 0), dtype), dy


def check(backend, grid, tokens, density, layout="io", dtype=jnp.float32, seed=0):
    mask = random_mask(backend, grid, density, seed)
    run, arrays = product(backend, mask, layout), operands(mask, tokens, dtype)
    x, weight, dy = (np.asarray(array, np.float64) for array in arrays)
    results = run(*arrays)
    for actual, expected in zip(results, (x @ weight, dy @ weight.T, x.T @ dy * mask)):
        assert actual.dtype == dtype
        tolerance = 8 * float(jnp.finfo(dtype).eps) * np.abs(expected).max(initial=0)
        tolerance *= 2 if dtype == jnp.float32 else 1 / 8
        np.testing.assert_allclose(np.asarray(actual, np.float64), expected, atol=tolerance)
    assert not np.asarray(results[2])[~mask].any()
    assert_same_bits(results, run(*arrays))


QUICK = [
    ("cpu", (1, 1), 3, 1),
    ("cpu", (64, 48), 0, 0.2),
    ("cpu", (70, 37), 7, 0, "oi"),
    ("cpu", (1100, 2053), 131, 0.05, "oi"),
    ("cpu", (50, 90), 70, 0.2, "io", jnp.bfloat16),
    ("blocks", (40, 5), 7, 0.5),
]
SLOW = [  # each new number of tokens compiles another kernel
    ("tpu", (4, 3), 520, 0.9),
    ("cpu", (37, 70), 1, 0.2, "oi"),
    ("cpu", (2048, 1025), 19, 0.1),
    ("cpu", (20, 1024), 256, 1),
    ("blocks", (5, 40), 7, 0.5, "oi", jnp.bfloat16),
    ("tpu", (3, 4), 5, 0.9, "oi", jnp.bfloat16),
]


@pytest.mark.parametrize(
    "case", QUICK + [pytest.param(case, marks=pytest.mark.slow) for case in SLOW], ids=str
)
def test_products_and_gradients_equal_numpy_and_repeat(case):
    check(*case)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_shapes(seed):
    rng = np.random.default_rng(seed)
    backend, most = ("cpu", 2200) if seed % 4 else ("blocks", 60)
    grid, tokens = tuple(rng.integers(1, most, 2).tolist()), int(2 ** rng.uniform(0, 8))
    check(backend, grid, tokens, 10 ** rng.uniform(-3, 0), str(rng.choice(["io", "oi"])), seed=seed)


@pytest.mark.parametrize("backend", ["cpu", "blocks", pytest.param("tpu", marks=pytest.mark.slow)])
def test_non_finite_values_spread_through_kept_weights_alone(backend):
    """A dense product would fill whole rows with NaN, so this also shows that zeros are skipped."""
    mask = random_mask(backend, (4, 4) if backend == "tpu" else (9, 7), 0.9)
    x, weight, dy = (np.array(array) for array in operands(mask, 5))
    row, column = np.argwhere(mask)[0]
    x[1, row], x[3, 2 * BLOCKS[backend][0]], dy[2, column] = np.inf, np.nan, np.nan
    weight[tuple(np.argwhere(mask)[-1])] = -np.inf
    with np.errstate(invalid="ignore"):
        y = np.where(mask, x[:, :, None] * weight, 0).sum(1)
        dx = np.where(mask, dy[:, None, :] * weight, 0).sum(2)
        dweight = np.where(mask, (x[:, :, None] * dy[:, None, :]).sum(0), 0)
    for actual, expected in zip(product(backend, mask)(x, weight, dy), (y, dx, dweight)):
        assert np.isfinite(expected).any() and not np.isfinite(expected).all()
        np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize(("backend", "grid"), [("cpu", (5, 130)), ("blocks", (5, 17))])
def test_a_pruned_weight_that_is_not_zero_still_counts(backend, grid):
    mask = random_mask(backend, grid, 0.2)
    run, (x, weight, dy) = product(backend, mask), operands(mask, 3)
    for place in np.argwhere(~mask)[[0, -1]]:
        revived = weight.at[tuple(place)].set(9)
        for actual, expected in zip(
            run(x, revived, dy), (x @ revived, dy @ revived.T, x.T @ dy * mask)
        ):
            np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["io", "oi"])
def test_the_pallas_kernels_lower_for_a_tpu(layout):
    mask = random_mask("tpu", (4, 3), 0.9)
    export = jax.export.export(product("tpu", mask, layout), platforms=["tpu"])
    assert export(*operands(mask, 1000, jnp.bfloat16)).mlir_module().count("tpu_custom_call") == 3


@pytest.mark.slow
def test_an_exported_gradient_is_dense_and_right():
    mask = random_mask("cpu", (9, 7), 0.5)
    run, arrays = product("cpu", mask), operands(mask, 3)
    for actual, expected in zip(jax.export.export(run)(*arrays).call(*arrays), run(*arrays)):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def in_a_new_process(code, **environment):
    tests = pathlib.Path(__file__).parents[1]
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [tests.parent, tests, tests / "products"]))
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, env=os.environ | environment, text=True)


@pytest.mark.slow
def test_other_processors_and_thread_counts_and_the_kernel_cache(tmp_path):
    code = "import test_back_ends as t; t.check('cpu', (1100, 2053), 131, 0.2, 'oi')"
    machine = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    logs = [
        in_a_new_process(code, NUMBA_NUM_THREADS=threads, NUMBA_DEBUG_CACHE="1", **machine)
        for threads in ("7", "1")
    ]
    assert "data saved" in logs[0] and "data saved" not in logs[1] and "data loaded" in logs[1]


@pytest.mark.slow
def test_without_numba_products_are_dense_and_say_why():
    code = """
import sys; sys.modules["numba"] = None
import test_back_ends as t, jaxsparse
t.check("cpu", (20, 30), 5, 0.2)
params, sparsity = {"w": t.normal((8, 8))}, jaxsparse.static(0.9)
state = sparsity.init(params)
print(jaxsparse.products(lambda p: t.normal((3, 8)) @ p["w"], sparsity, params, state))
"""
    assert "install jaxsparse[cpu]" in in_a_new_process(code)
