"""Real models in each framework train exactly as a flat dict of the same arrays does."""

import functools

import chex
import equinox as eqx
import flax
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from helpers import like, normal, run, stepper, sweep
from table import NEED_SIDES, TABLE, each

import jaxsparse

KEY = jax.random.key(0)


def by_name(tree):
    """An independent spelling of the naming rule."""
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".").replace("/", ".")
        leaves[name.removeprefix("params.").removesuffix(".value")] = leaf
    return leaves


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x = x + nn.MultiHeadDotProductAttention(2, name="attn")(nn.LayerNorm()(x))
        init = nn.with_partitioning(nn.initializers.normal(), (None, None))
        return nn.Dense(8, name="mlp", kernel_init=init)(x), None


class LinenNet(nn.Module):
    """A convolution, a scanned transformer and an MLP."""

    @nn.compact
    def __call__(self, tokens):
        x = nn.Conv(8, 3, name="conv")(nn.Embed(5, 8)(tokens)) + self.param(
            "cls", nn.zeros, (1, 1, 8)
        )
        stack = nn.scan(
            Block,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=2,
            metadata_params={nn.PARTITION_NAME: None},
        )
        return nn.Dense(4, name="head")(stack(name="blocks")(x)[0])


def linen_params():
    return LinenNet().init(KEY, jnp.zeros((1, 4), int))


def equinox_model():
    return {
        "table": eqx.nn.Linear(8, 8, key=KEY),
        "embedding": eqx.nn.Embedding(5, 8, key=KEY),
        "conv": eqx.nn.Conv2d(8, 8, 3, key=KEY),
        "attn": eqx.nn.MultiheadAttention(2, 8, key=KEY),
        "norm": eqx.nn.LayerNorm((4, 8)),
        "mlp": eqx.nn.MLP(8, 8, 8, 1, key=KEY),
    }


def haiku_params():
    def net(tokens):
        x = hk.BatchNorm(True, True, 0.9)(hk.Conv1D(8, 3)(hk.Embed(5, 8)(tokens)), True)
        x = hk.MultiHeadAttention(2, 4, w_init=hk.initializers.RandomNormal(), name="attn")(x, x, x)
        return hk.nets.MLP([8])(hk.LayerNorm(-1, True, True)(x))

    return hk.transform_with_state(net).init(KEY, jnp.zeros((2, 4), int))[0]


def nnx_model():
    # flax.nnx 0.12.12 cannot be imported with JAX 0.12.2.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)

    class Layers(nnx.Module):
        def __init__(self, **layers):
            for name, layer in layers.items():
                setattr(self, name, layer)

    return nnx, Layers(
        embed=nnx.Embed(5, 8, rngs=rngs),
        conv=nnx.Conv(8, 8, 3, rngs=rngs),
        norm=nnx.LayerNorm(8, rngs=rngs),
        attn=nnx.MultiHeadAttention(2, 8, rngs=rngs),
        mlp=nnx.Linear(8, 8, rngs=rngs),
    )


def nnx_params():
    nnx, model = nnx_model()
    return nnx.state(model, nnx.Param)


def attention(prefix, suffix, last="out"):
    return [f"{prefix}{part}{suffix}" for part in ("query", "key", "value", last)]


@pytest.mark.parametrize(
    ("make", "matrices"),
    [
        (
            linen_params,
            [
                "conv.kernel",
                "head.kernel",
                "blocks.mlp.kernel",
                *attention("blocks.attn.", ".kernel"),
            ],
        ),
        (nnx_params, ["conv.kernel", "mlp.kernel", *attention("attn.", ".kernel")]),
        (
            equinox_model,
            [
                "table.weight",
                "conv.weight",
                "mlp.layers.0.weight",
                "mlp.layers.1.weight",
                *attention("attn.", "_proj.weight", "output"),
            ],
        ),
        (haiku_params, ["conv1_d.w", "mlp.~.linear_0.w", *attention("attn.", ".w", "linear")]),
        (lambda: {"w": jnp.ones((2, 4, 4)), "b": jnp.ones((2, 4))}, ["w"]),
    ],
)
def test_the_default_filter_takes_the_weight_matrices(make, matrices):
    found = jaxsparse.masks(jaxsparse.static(0.5).init(make()))
    assert sorted(found) == sorted(matrices)
    for name, mask in found.items():
        if name.startswith("blocks"):
            assert [layer.mean() for layer in mask] == [0.5, 0.5]


def through_train_state(tx, params, grads):
    state = TrainState.create(apply_fn=None, params=params, tx=jaxsparse.enforce(tx))
    step = jax.jit(lambda state, g: state.apply_gradients(grads=g))
    for g in grads:
        state = step(state, g)
    return state.params


def through_nnx(tx, _, grads):
    nnx, model = nnx_model()
    optimizer = nnx.Optimizer(model, jaxsparse.enforce(tx), wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer, g: optimizer.update(model, g))
    for g in grads:
        step(model, optimizer, g)
    params = nnx.state(model, nnx.Param)
    assert not any(row.violations for row in jaxsparse.report(params, optimizer.opt_state).rows)
    held, boxed = jaxsparse.apply_masks(params, optimizer.opt_state)
    chex.assert_trees_all_close(held, params, atol=1e-6)
    chex.assert_trees_all_equal_structs(boxed, optimizer.opt_state)
    return params


def through_equinox(tx, params, grads):
    model, state = equinox_model(), tx.init(params)

    @eqx.filter_jit
    def step(model, state, g):  # the model has functions among its leaves
        updates, state = tx.update(g, state, model)
        return jaxsparse.apply_updates(model, updates, state)

    for g in grads:
        model, state = step(model, state, g)
    return eqx.filter(model, eqx.is_array)


def through_a_loop(tx, params, grads, entrance="apply_updates"):
    return run(tx, params, len(grads), entrance, lambda _, i: grads[i - 1], start_sparse=False)[-1][
        0
    ]


CASES = {
    "linen": (linen_params, through_train_state),
    "nnx": (nnx_params, through_nnx),
    "equinox": (lambda: eqx.filter(equinox_model(), eqx.is_array), through_equinox),
    "frozen_dict": (
        lambda: flax.core.freeze({"a": {"kernel": normal((8, 8))}}),
        through_train_state,
    ),
    "haiku": (lambda: {"mlp/~/linear": {"w": normal((8, 8)), "b": normal((8,))}}, through_a_loop),
    "list": (lambda: [(normal((16, 8)), normal((8,)))], through_a_loop),
    "bare_array": (lambda: normal((8, 8)), through_a_loop),
}


@each("rigl")
@sweep("case", CASES, "nnx", "equinox", "haiku", "bare_array")
def test_equals_a_flat_dict(case, kind):
    make, train = CASES[case]
    params, tx = make(), TABLE[kind](optax.adam(0.1))
    if case == "bare_array" and kind in NEED_SIDES:  # nothing shows which axis is its input
        with pytest.raises(ValueError, match="layout: is not given"):
            tx.init(params)
        return
    grads = [like(params, i) for i in range(3)]
    actual = train(tx, params, grads)
    assert jax.tree.structure(actual) == jax.tree.structure(params)
    entrance = "enforce" if train in (through_train_state, through_nnx) else "apply_updates"
    expected = through_a_loop(tx, by_name(make()), [by_name(g) for g in grads], entrance)
    for name, weight in by_name(actual).items():
        np.testing.assert_allclose(weight, expected[name], atol=1e-6, err_msg=name)
        np.testing.assert_array_equal(weight == 0, expected[name] == 0)


@each("rigl", "all_stages", "compact")
def test_a_run_traces_once_and_donates(kind):
    traces, tx = [], TABLE[kind](optax.adam(0.1))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, grads):
        traces.append(None)
        return stepper(tx)(params, state, grads)

    params = {"kernel": normal((8, 8)), "w": normal((8, 8))}
    state = tx.init(params)
    for i in range(5):
        old = params
        params, state = step(params, state, like(params, i))
    assert len(traces) == 1 and old["kernel"].is_deleted()


@pytest.mark.parametrize("make", [linen_params, nnx_params, equinox_model])
def test_files_keep_the_structure_of_like(make, tmp_path):
    pruned = jaxsparse.prune(make(), 0.9)
    jaxsparse.save(tmp_path / "model", pruned)
    loaded = jaxsparse.load(tmp_path / "model", like=make())
    assert eqx.tree_equal(loaded, pruned)
