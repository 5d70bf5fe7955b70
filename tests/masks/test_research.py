"""State of an algorithm's own, scores from elsewhere, constant fan-in and `rescale`."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ENTRANCES, highest, like, masks, mlp, normal, run

import jaxsparse
from jaxsparse import compact, dynamic, rigl, sparsify, static

PARAMS = {"kernel": normal((10, 12))}
U = {"freq": 2}


def like_rigl(layer):
    return abs(layer.weights), abs(layer.grads)


@pytest.mark.parametrize("combine", [optax.chain, compact])
def test_a_users_rigl_is_rigl(combine):
    algorithms = dynamic(like_rigl, 0.75, U), rigl(0.75, U)
    runs = [run(combine(tx, optax.adam(0.1)), mlp(), 5)[-1][0] for tx in algorithms]
    chex.assert_trees_all_equal(*runs)


def test_a_users_algorithm_is_checked_by_what_it_does():
    with pytest.raises(ValueError, match="cannot reach sparsity"):
        dynamic(like_rigl, 0.9, {"steps": [5]}).init(PARAMS)
    with pytest.raises(ValueError, match="returns masks"):
        compact(dynamic(lambda layer: layer.mask, 0.5), optax.adam(0.1)).init(PARAMS)
    blind = dynamic(lambda layer: (abs(layer.weights), layer.noise), 0.5, U)
    assert masks(run(optax.chain(optax.adam(0.1), blind), PARAMS, 2)[-1][1])["kernel"].sum() == 60


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_movement_pruning_matches_numpy(entrance):
    tx = optax.chain(jaxsparse.ste(0.75, score="movement"), optax.sgd(0.25))
    dense, total = np.asarray(PARAMS["kernel"]), 0
    for step, (params, _) in enumerate(run(tx, PARAMS, 4, entrance)[1:], 1):
        grad = np.asarray(like(PARAMS, step)["kernel"])
        total, dense = total - dense * grad, dense - 0.25 * grad
        np.testing.assert_allclose(params["kernel"], dense * highest(total, 30), atol=1e-5)


@pytest.mark.parametrize("combine", [optax.chain, compact])
def test_track_runs_on_every_step_and_is_never_cleared(combine):
    tx = dynamic(
        lambda layer: layer.state,
        0.75,
        {"freq": 3},
        track=lambda layer: 0.5 * layer.state + abs(layer.grads),
    )
    state = run(combine(tx, optax.adam(0.1)), PARAMS, 6)[-1][1]
    expected = sum(0.5 ** (6 - i) * abs(like(PARAMS, i)["kernel"]) for i in range(1, 7))
    np.testing.assert_allclose(optax.tree.get(state, "tracked")["kernel"], expected, rtol=1e-5)
    np.testing.assert_array_equal(masks(state)["kernel"], highest(expected, 30))


def test_scores_from_elsewhere():
    tree = like(mlp(), 7)
    for scores in tree, {f"{name}/kernel": layer["kernel"] for name, layer in tree.items()}:
        tx = optax.chain(jaxsparse.gmp([0.25, 0.5], score=scores), optax.sgd(0.1))
        for (_, state), kept in zip(run(tx, mlp(), 1), [96, 64]):
            np.testing.assert_array_equal(
                masks(state)["a.kernel"], highest(tree["a"]["kernel"], kept)
            )


@pytest.mark.parametrize("distribution", ["uniform", "erk"])
@pytest.mark.parametrize(
    "algorithm", ["rigl", *(pytest.param(n, marks=pytest.mark.slow) for n in ("set", "gmp", "ste"))]
)
def test_fan_in_is_the_same_for_every_output(algorithm, distribution):
    params = {"conv": {"kernel": normal((3, 3, 4, 6))}, "fc": {"weight": normal((5, 24))}}
    level = [0.75, 0.75] if algorithm == "gmp" else 0.75
    options = {"update": {"freq": 1}, "pattern": "fan_in", "distribution": distribution}
    tx = optax.chain(sparsify(level, algorithm=algorithm, **options), optax.sgd(1.0))
    history = [masks(state) for _, state in run(tx, params, 3)]
    # ERK shares 84 weights out as 16 to 29, which is 4.98 and 10.8 for each output.
    expected = [{9}, {6}] if distribution == "uniform" else [{5}, {11}]
    for found in history:
        assert [{*found["conv.kernel"].sum((0, 1, 2))}, {*found["fc.weight"].sum(1)}] == expected
    assert (history[0]["fc.weight"] != history[-1]["fc.weight"]).any() == (algorithm != "gmp")


def test_fan_in_keeps_each_outputs_largest():
    kept = jaxsparse.prune(PARAMS, 0.7, pattern="fan_in")["kernel"] != 0
    np.testing.assert_array_equal(kept.T, [highest(abs(w), 3) for w in PARAMS["kernel"].T])


@pytest.mark.parametrize(("letters", "inputs"), [("wio", (0, 1)), ("iso", (0,)), ("oio", (1,))])
def test_rescale_keeps_each_outputs_norm(letters, inputs):
    params = {"p": jnp.ones((6, 5, 4)), "bias": jnp.ones(3)}
    state = static(0.8, layout=letters).init(params)
    rescale = jax.jit(functools.partial(jaxsparse.rescale, layout=letters))
    scaled, _ = jaxsparse.apply_masks(rescale(params, state), state)
    is_alive, fan_in = masks(state)["p"].any(inputs), params["p"].sum(inputs)
    np.testing.assert_allclose((scaled["p"] ** 2).sum(inputs), fan_in * is_alive, rtol=1e-5)
    np.testing.assert_array_equal(scaled["bias"], params["bias"])


def test_rescale_does_not_guess_the_outputs():
    params = {"mixer": normal((4, 8))}
    with pytest.raises(ValueError, match="layout: is not given"):
        jaxsparse.rescale(params, static(0.5).init(params))
