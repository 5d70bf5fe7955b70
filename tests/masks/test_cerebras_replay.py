"""Runs recorded from cerebras-pytorch; see data/README.md."""

import json
import pathlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ENTRANCES, masks, run, sweep

import jaxsparse

RUNS = json.loads((pathlib.Path(__file__).parents[1] / "data/cerebras_runs.json").read_text())


def in_torch_layout(values):
    return {name: jnp.array(value, jnp.float32) for name, value in values.items()}


def in_flax_layout(values):
    return {n.replace("weight", "kernel"): v.T for n, v in in_torch_layout(values).items()}


def replay(recording, config, entrance, read):
    rates = jnp.array([step["lr"] for step in recording["steps"]])
    optimizer = {
        "sgd": optax.sgd(lambda i: rates[i], momentum=0.9),
        "adamw": optax.adamw(lambda i: rates[i], eps=1e-12, weight_decay=0.1),
    }[recording["optimizer"]]
    tx = optax.chain(jaxsparse.from_config(config), optimizer)
    steps = recording["steps"]
    history = run(
        tx,
        read(recording["params"]),
        len(steps),
        entrance,
        lambda _, i: read(steps[i - 1]["grads"]),
    )
    for (params, _), step in zip(history[1:], steps):
        chex.assert_trees_all_close(params, read(step["params"]), atol=2e-5, rtol=0)
    expected = jax.tree.map(lambda m: np.asarray(m, bool), read(recording["final_masks"]))
    chex.assert_trees_all_equal(masks(history[-1][1]), expected)


@sweep("entrance", ENTRANCES, "apply_updates")
@pytest.mark.parametrize("name", RUNS)
def test_replay(name, entrance):
    replay(RUNS[name], RUNS[name]["config"], entrance, in_torch_layout)


@pytest.mark.parametrize(
    "name",
    ["selective_outlier_adamw", "static_checkerboard", "rigl_balance_in", "rigl_balance_out"],
)
def test_replay_in_flax_layout(name):
    config = json.loads(json.dumps(RUNS[name]["config"]).replace("weight", "kernel"))
    replay(RUNS[name], config, "enforce", in_flax_layout)
