"""Training with `jaxsparse.value_and_grad` gives the weights of `jax.value_and_grad`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import flat, masks, mlp, normal

import jaxsparse

UPDATE = {"freq": 3}
RIGL = jaxsparse.rigl(0.75, UPDATE)
CUBIC = {"type": "cubic", "final": 0.9, "end": 6}
GMP = jaxsparse.gmp(CUBIC, UPDATE)
OPTIMIZER = optax.sgd(0.05, momentum=0.9)


def loss(params, x):
    hidden = jnp.tanh(x @ params["a"]["kernel"] + params["a"]["bias"][None])
    y = hidden @ params["b"]["kernel"] + params["b"]["bias"][None]
    return jnp.mean((y - x[:, :12]) ** 2), y


def chain(sparsity):
    return optax.chain(sparsity, OPTIMIZER)


def compact(sparsity):
    return jaxsparse.compact(sparsity, OPTIMIZER)


def micro_batches(sparsity):
    return optax.MultiSteps(chain(sparsity), 2)


def train(tx, gradient, steps, start_sparse):
    traces = []

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, x):
        traces.append(None)
        (value, y), grads = gradient(params, state, x)
        updates, state = tx.update(grads, state, params)
        return *jaxsparse.apply_updates(params, updates, state), (value, y, grads)

    params, history = mlp(), []
    state = tx.init(params)
    if start_sparse:
        params, state = jaxsparse.apply_masks(params, state)
    for i in range(steps):
        before = masks(state)
        params, state, (value, y, grads) = step(params, state, normal((9, 16), i))
        history.append((flat({"params": params, "loss": value, "y": y}), flat(grads), before))
    assert len(traces) == 1
    return history


def case(name, sparsity, make, complete=(), backend="cpu", start_sparse=True, slow=True):
    marks = [pytest.mark.slow] * slow
    return pytest.param(sparsity, make, complete, backend, start_sparse, id=name, marks=marks)


@pytest.mark.parametrize(
    ("sparsity", "make", "complete", "backend", "start_sparse"),
    [
        case("rigl, not masked first", RIGL, chain, [3, 6], start_sparse=False),
        case("rigl, compact", RIGL, compact, [3, 6], slow=False),
        case("rigl, micro-batches", RIGL, micro_batches, [5, 6]),
        case("gmp", GMP, chain),
        case("set", jaxsparse.set(0.75, UPDATE), compact),
        case("ste", jaxsparse.ste(0.75), chain, range(1, 9)),
        case("2:4", jaxsparse.static(pattern="2:4"), chain),
        case("movement", jaxsparse.gmp(CUBIC, UPDATE, score="movement"), chain, range(1, 9)),
        case("blocks", jaxsparse.rigl(0.75, UPDATE, pattern="4x2"), chain, [3, 6], "blocks"),
        case("ste, blocks", jaxsparse.ste(0.75, pattern="4x2"), chain, range(1, 9), "blocks"),
        case("all dense", RIGL, chain, [3, 6], "auto"),
    ],
)
def test_whole_runs_agree(sparsity, make, complete, backend, start_sparse):
    def reference(params, state, x):
        return jax.value_and_grad(loss, has_aux=True)(params, x)

    gradient = jaxsparse.value_and_grad(loss, sparsity, has_aux=True, backend=backend)
    runs = [train(make(sparsity), each, 8, start_sparse) for each in (gradient, reference)]
    for step, ((results, grads, kept), (expected, full, _)) in enumerate(zip(*runs), 1):
        for name in expected:
            np.testing.assert_allclose(results[name], expected[name], atol=2e-5)
        for name, grad in full.items():
            wanted = grad if step in complete else np.where(kept.get(name, True), grad, 0)
            np.testing.assert_allclose(grads[name], wanted, atol=2e-5)


@pytest.mark.slow
def test_a_model_goes_sparse_as_gmp_thins_it_with_no_retrace():
    """An infinite input reaches every output of a dense product, and few of a sparse one."""
    sparsity = jaxsparse.gmp(lambda step: 0.475 * jnp.minimum(step, 2), {"freq": 1})
    params, x = {"kernel": normal((768, 768))}, normal((1024, 768)).at[0, 0].set(jnp.inf)
    state, traces = sparsity.init(params), []

    def model(params, x):
        traces.append(None)
        return 0.0, x @ params["kernel"]

    @jax.jit
    def step(params, state, x):
        (_, y), grads = jaxsparse.value_and_grad(model, sparsity, True)(params, state, x)
        updates, state = sparsity.update(grads, state, params)
        return *jaxsparse.apply_updates(params, updates, state), jnp.isfinite(y[0]).mean()

    finite, told = [], []
    for _ in range(3):
        told.append(jaxsparse.products(lambda p: x @ p["kernel"], sparsity, params, state)[0])
        params, state, share = step(params, state, x)
        finite.append(float(share))
    assert finite == pytest.approx([0, 0, 0.95], abs=0.04) and len(traces) == 1
    assert [row.product for row in told] == ["dense", "dense", "cpu"]
    assert [row.sparsity for row in told] == pytest.approx([0, 0.475, 0.95], abs=1e-3)


@pytest.mark.slow
def test_an_ensemble_under_vmap():
    members = [
        jaxsparse.apply_masks(mlp(), jaxsparse.static(0.5, seed=s).init(mlp())) for s in (0, 1)
    ]
    members[1] = mlp(), members[1][1]  # its pruned weights are not zero, so it runs dense
    gradient = jaxsparse.value_and_grad(loss, jaxsparse.static(0.5), has_aux=True, backend="cpu")
    stacked, x = jax.tree.map(lambda *leaves: jnp.stack(leaves), *members), normal((5, 16))
    _, grads = jax.jit(jax.vmap(gradient, (0, 0, None)))(*stacked, x)
    for i, (params, state) in enumerate(members):
        for name, grad in flat(jax.grad(loss, has_aux=True)(params, x)[0]).items():
            np.testing.assert_allclose(
                flat(grads)[name][i], grad * masks(state).get(name, 1), atol=1e-5
            )


@pytest.mark.slow
def test_a_gradient_can_be_differentiated_again():
    sparsity, x = jaxsparse.static(0.5), normal((5, 16))
    params, state = jaxsparse.apply_masks(mlp(), sparsity.init(mlp()))
    gradient = jaxsparse.value_and_grad(loss, sparsity, has_aux=True, backend="cpu")

    def penalty(gradient, params):
        return jnp.sum(gradient(params)[1]["a"]["bias"] ** 2)

    curvature = jax.jit(jax.grad(penalty, 1), static_argnums=0)
    actual = curvature(lambda params: gradient(params, state, x), params)
    expected = curvature(lambda params: jax.value_and_grad(loss, has_aux=True)(params, x), params)
    for name, value in flat(expected).items():
        np.testing.assert_allclose(flat(actual)[name], value, atol=1e-5)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"sparsifier: .*sparsify"):
        jaxsparse.value_and_grad(loss, chain(RIGL))(mlp(), chain(RIGL).init(mlp()))
    with pytest.raises(ValueError, match=r"backend: .*'gpu'"):
        jaxsparse.value_and_grad(loss, RIGL, backend="gpu")
    with pytest.raises((TypeError, ValueError), match="opt_state"):
        jaxsparse.value_and_grad(loss, RIGL, True)(mlp(), normal((5, 16)))
