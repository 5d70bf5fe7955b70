"""Bad input gets an error that names the option, the value and the fix."""

import jax.numpy as jnp
import optax
import pytest
from helpers import mlp, run

import jaxsparse
from jaxsparse import compress, dynamic, gmp, group, prune, rigl, selective_grad, sparsify, static

EVERY = {"freq": 1}
AT_CONSTRUCTION = [
    (lambda: sparsify("2:4"), r"Write pattern='2:4'"),
    (
        lambda: jaxsparse.report((mlp(), static(0.5).init(mlp()))),
        r"params holds an optimizer state",
    ),
    (lambda: prune(mlp(), 0.5, model=lambda p, x: x, data=[jnp.ones(2)]), r"It must use params"),
    (lambda: static(0.5, layout="ix"), r"layout: got 'ix'"),
    (lambda: static(0.5, layout="io", axis=0), r"layout: 'io' names every axis"),
    (lambda: static(0.5, pattern="fan_in", distribution="global"), r"Use 'uniform' or 'erk'"),
    (lambda: gmp([0, 0.5], score="movement", track=abs), r"track: .*both set layer.state"),
    (lambda: gmp([0, 0.5], track=0.9), r"track: got 0.9"),
    (lambda: gmp([0, 0.5], score={}), r"score: got a dict with no arrays"),
    (lambda: sparsify(90), r"sparsity: got 90.*write 0.9"),
    (lambda: sparsify(-0.1), r"sparsity: got -0.1"),
    (lambda: sparsify(jnp.array(90.0)), r"sparsity: got 90"),
    (lambda: sparsify(True), r"sparsity: got True"),
    (lambda: sparsify(float("nan")), r"sparsity: got nan"),
    (lambda: static(1), r"sparsity: got 1"),
    (lambda: sparsify(algorithm="static"), r"sparsity: is missing"),
    (lambda: static([0.1, 0.2]), r"static needs a constant"),
    (lambda: static(optax.linear_schedule(0, 0.5, 9)), r"static needs a constant"),
    (lambda: gmp(0.5), r"gmp needs a schedule"),
    (lambda: gmp({"type": "constant", "value": 0.5}), r"gmp needs a schedule"),
    (lambda: gmp([0.5, 75]), r"sparsity\[1\]: got 75"),
    (lambda: gmp({"type": "cubic", "final": 90, "end": 9}), r"sparsity.final: got 90"),
    (lambda: gmp({"type": "cubic", "final": 0.9}), r"sparsity.end: is missing"),
    (lambda: gmp({"type": "cubik"}), r"sparsity.type: .*Did you mean 'cubic'"),
    (lambda: gmp({"type": "linear", "init": 0, "slop": 1}), r"sparsity.slop: .*'slope'"),
    (lambda: gmp([0, 0.5], score="size"), r"score: unknown value 'size'"),
    (lambda: sparsify(0.5, algorithm="rigel"), r"algorithm: .*Did you mean 'rigl'"),
    (lambda: sparsify(0.5, init_metod="topk"), r"init_metod: .*Did you mean 'init_method'"),
    (lambda: sparsify(0.5, update=EVERY), r"update: is no option of static"),
    (lambda: sparsify({"sparsity": 0.5, "schedule": 0.5}), r"second time"),
    (lambda: sparsify(static(0.5), seed=1), r"seed: cannot change a ready algorithm"),
    (lambda: sparsify({"groups": []}), r"groups: got \[\]"),
    (lambda: rigl(0.5, {"freq": 0}), r"update.freq: got 0"),
    (lambda: rigl(0.5, {"freq": 1.5}), r"update.freq: got 1.5"),
    (lambda: rigl(0.5, {"start": 5, "stop": 5}), r"update.stop: got 5"),
    (lambda: rigl(0.5, {"freq": 2, "steps": [1]}), r"update.steps"),
    (lambda: rigl(0.5, 100), r"update: got 100.*freq"),
    (lambda: rigl(0.5), r"update: is None, but rigl needs it"),
    (lambda: jaxsparse.set(0.5), r"update: is None, but set needs it"),
    (lambda: rigl(0.5, EVERY, 30), r"drop_fraction: got 30"),
    (lambda: rigl(0.5, EVERY, balance_in_groups=2, balance_out_groups=2), r"Give only one"),
    (lambda: rigl(0.5, EVERY, balance_in_groups=2, distribution="global"), r"Leave one out"),
    (lambda: static(0.9, pattern="2:4"), r"0.9 contradicts pattern '2:4'"),
    (lambda: gmp([0, 0.75], pattern="2:4"), r"0.75 contradicts pattern '2:4'"),
    (lambda: static(0.5, pattern="4:2"), r"pattern: got '4:2'"),
    (lambda: static(0.5, pattern="2x2", init_method="checkerboard"), r"pattern of its own"),
    (lambda: static(0.5, seed=1.5), r"seed: got 1.5"),
    (lambda: static(0.5, param_filter=[]), r"param_filter: got \[\]"),
    (lambda: jaxsparse.ste(0.5, decay=-1), r"decay: got -1"),
    (lambda: group({}), r"group: has no rules"),
    (lambda: group(), r"group: has no rules"),
    (lambda: group({"a.*": 0.5}), r"Map each filter to an algorithm"),
    (lambda: compress("mx7", "*"), r"format: unknown value 'mx7'"),
    (lambda: compress("mx8", "*", block_size=0), r"block_size: got 0"),
    (lambda: selective_grad(init_method="outliers"), r"Did you mean 'outlier'"),
    (lambda: prune(mlp(), [0, 0.5], algorithm="gmp"), r"prune acts once"),
    (lambda: prune(mlp(), 0.5, score="saliency"), r"score: needs gradients"),
    (lambda: sparsify("c.yaml"), r"from_config"),
    (lambda: sparsify(optax.adam(1.0)), r"is an optimizer"),
    (lambda: jaxsparse.save(mlp(), "file"), r"path comes first"),
    (lambda: jaxsparse.load("."), r"is a folder"),
    (lambda: sparsify(), r"spec: is missing"),
    (
        lambda: prune({"weight": jnp.ones((8, 4)), "bias": jnp.ones(4)}, pattern="2:4"),
        r"layout: is not given.*'weight'.*jaxsparse.layouts.*layout='io'",
    ),
    (lambda: selective_grad().init({"kernel": jnp.ones((4, 1))}), r"'kernel'.*has only one"),
    (lambda: static(0.5, param_filter="*").init({"n": jnp.arange(4)}), r"'n', which is int32"),
    (lambda: static(0.5).init({"a.b": jnp.eye(2), "a/b": jnp.eye(2)}), r"both called 'a.b'"),
    (
        lambda: compress("mx10", "*").init({"w": jnp.ones((4, 4), jnp.float8_e4m3fn)}),
        r"float8_e4m3fn, which cannot hold 'mx10'",
    ),
]
AT_INIT = [
    (static(0.5, param_filter=["a.kernel", "c.*"]), r"'c.\*' selects no parameter"),
    (group({"*.kernel": static(0.5), "a.kernel": static(0.2)}), r"'a.kernel' has no effect"),
    (group(static(0.5), {"a.*": None}), r"'a.\*' has no effect"),
    (static(0.995), r"0.995 keeps no weight at all of 'b.kernel'"),
    (static(0.5, layout="sio"), r"layout: 'sio' has 3 letters, but 'a.kernel'"),
    (static(0.5, layout={"c.*": "io"}), r"layout: 'c.\*' matches no parameter"),
    (gmp([0, 0.5], score={"a.kernel": jnp.ones((16, 8))}), r"score: has no scores for 'b.kernel'"),
    (static(0.5, param_filter="a.kernal"), r"selects no parameter.*nearest names are 'a.kernel'"),
    (compress("mx8", "*.weight"), r"selects no parameter"),
    (selective_grad("*.weight"), r"selects no parameter"),
    (selective_grad(init_method=lambda w: w), r"init_method: returned float32"),
    (rigl(0.5, EVERY, balance_out_groups=8), r"balance_out_groups: 8 does not divide.*'b.kernel'"),
    (static(pattern="1:3"), r"pattern: '1:3' does not divide the input axis of 'a.kernel'"),
    (static(0.5, pattern="4x8"), r"pattern: '4x8' does not divide the output axis of 'b.kernel'"),
    (static(0.5, axis=2), r"axis: 2 is out of range for 'a.kernel'"),
    (static(0.5, stacked_axes=1), r"stacked_axes: 1 leaves no weight matrix"),
    (rigl(0.9, {"start": 10, "freq": 10, "stop": 40}), r"3 updates cannot reach sparsity 0.9"),
    (static(init_method={"a.kernel": jnp.ones((8, 16))}), r"'a.kernel' has shape \(8, 16\)"),
    (static(init_method={"a.kernel": jnp.full((16, 8), 0.5)}), r"other than 0 and 1"),
    (static(0.5, init_method=lambda layer: layer.weights[0]), r"returned \(8,\)"),
    (jaxsparse.enforce(static(0.5)), r"no optimizer in it"),
    (jaxsparse.enforce(optax.chain(static(0.5), compress("mx8", "*"))), r"no optimizer in it"),
    (jaxsparse.enforce(optax.adam(1.0)), r"holds no jaxsparse state"),
]
IN_A_STEP = [
    (dynamic(lambda layer: layer.state, 0.5, track=lambda layer: 1), r"track: returned int"),
    (optax.chain(rigl(0.5, EVERY), optax.apply_every(2), optax.sgd(1.0)), r"ahead of apply_every"),
    (optax.chain(optax.adam(1.0), dynamic(lambda x: x.grads, 0.5)), r"comes after an optimizer"),
    (optax.chain(optax.adam(1.0), gmp([0, 0.5], score="movement")), r"comes after an optimizer"),
    (optax.chain(optax.adam(1.0), rigl(0.5, EVERY)), r"comes after an optimizer"),
    (optax.named_chain(("z", optax.adam(1.0)), ("a", rigl(0.5, EVERY))), r"after an optimizer"),
    (optax.chain(rigl(0.5, EVERY), optax.MultiSteps(optax.adam(1.0), 2)), r"outside MultiSteps"),
    (optax.chain(rigl(0.5, EVERY), optax.flatten(optax.adam(1.0))), r"Remove optax.flatten"),
    (optax.chain(static(0.5), static(0.2)), r"two sparsify transformations both take"),
    (optax.chain(compress("mx8", "*"), compress("mx9", "a.*")), r"two compress"),
    (optax.chain(selective_grad(), selective_grad()), r"two selective_grad"),
    (dynamic(lambda layer: layer.mask, pattern="2:4"), r"Return scores instead"),
    (optax.adam(1.0), r"holds no jaxsparse state"),
]


@pytest.mark.parametrize(("make", "message"), AT_CONSTRUCTION)
def test_at_construction(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(("tx", "message"), AT_INIT)
def test_at_init(tx, message):
    with pytest.raises(ValueError, match=message):
        tx.init(mlp())


@pytest.mark.parametrize(("tx", "message"), IN_A_STEP)
def test_in_a_step(tx, message):
    with pytest.raises(ValueError, match=message):
        run(tx, mlp(), 1, start_sparse=False)


@pytest.mark.parametrize(
    "tx", [static(0.5), sparsify(None), selective_grad(), compress("mx8", "*")]
)
def test_update_needs_params(tx):
    with pytest.raises(ValueError, match=r"tx.update\(grads, opt_state, params\)"):
        tx.update(mlp(), tx.init(mlp()))


def test_swapped_arguments():
    with pytest.raises(ValueError, match=r"\(params, updates, opt_state\)"):
        jaxsparse.apply_updates(mlp(), {"c": jnp.ones(2)}, static(0.5).init(mlp()))
