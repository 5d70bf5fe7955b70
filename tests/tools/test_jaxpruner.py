"""The function in docs/migrating.md runs JaxPruner's experiments, as recorded from JaxPruner."""

import json
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import flat, mlp, normal

import jaxsparse

ROOT = pathlib.Path(__file__).parents[2]
RUNS = json.loads((ROOT / "tests/data/jaxpruner_runs.json").read_text())
STEPS = 16


def loss(params, x):
    hidden = jnp.tanh(x @ params["a"]["kernel"] / 4 + params["a"]["bias"][None])
    return jnp.mean((hidden @ params["b"]["kernel"] + params["b"]["bias"][None] - x[:, :12]) ** 2)


def batch(step):
    return normal((8, 16), step)


def translated(config, **options):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/migrating.md").read_text(), re.S)
    exec(code, names := {})
    if "only" in config:
        options["filter_fn"] = lambda key, param: key == tuple(config["only"])
    fields = {key: value for key, value in config.items() if key != "only"}
    return names["like_jaxpruner"](mlp(), optax.adam(0.05), **fields, **options)


def kept(state):
    return {name: int(mask.sum()) for name, mask in jaxsparse.masks(state).items()}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n == "rigl" else pytest.mark.slow) for n in RUNS]
)
def test_replay(name):
    run, params = RUNS[name], mlp()
    tx = translated(run["config"])
    assert kept(tx.init(params)) == run["kept"][0]
    if run["config"]["algorithm"] in ("rigl", "static_sparse"):
        shapes = {name: weight.shape for name, weight in flat(params).items()}
        first = [np.array([*bits]).reshape(shapes[n]) == "1" for n, bits in run["first"].items()]
        by_shape = {mask.shape: jnp.asarray(mask) for mask in first}
        tx = translated(run["config"], init_method=lambda layer: by_shape[layer.weights.shape])

    @jax.jit
    def step(params, state, x):
        updates, state = tx.update(jax.grad(loss)(params, x), state, params)
        return jaxsparse.apply_updates(params, updates, state)

    state = tx.init(params)
    for i in range(STEPS):
        params, state = step(params, state, batch(i))
        assert kept(state) == run["kept"][i + 1]
    for name, weight in run["weights"].items():
        np.testing.assert_allclose(flat(params)[name].ravel(), weight, atol=2e-4)
