"""`prune` with a model and data."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsparse
from jaxsparse._core.compat import enable_x64

METHODS = ["admm", "sparsegpt", "wanda"]


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def correlated(seed, tokens, width=16):
    """Inputs of uneven size that partly repeat each other, as a trained model's do."""
    mixing = normal(0, 4, width) * 2
    sizes = np.exp(normal(1, width) / 2)
    return (normal(seed, tokens, 4) @ mixing + normal(seed + 99, tokens, width)) * sizes / 4


def linear(params, x):
    return x @ params["kernel"]


def block(x, up, down):
    return x + jnp.tanh(x @ up) @ down


def unrolled(params, x):
    for layer in params:
        x = block(x, layer["up"], layer["down"])
    return x


def error(model, params, pruned, x):
    expected = model(params, x)
    return float(jnp.sum((model(pruned, x) - expected) ** 2) / jnp.sum(expected**2))


LAYER = {"kernel": normal(2, 16, 16)}
BLOCKS = [{"up": normal(i, 16, 16) / 4, "down": normal(i + 9, 16, 16) / 4} for i in range(3)]
DATA, HELD_OUT = [correlated(seed, 128) for seed in (3, 4)], correlated(5, 512)


@functools.cache
def pruned_blocks(method):
    return jaxsparse.prune(BLOCKS, 0.5, model=unrolled, data=iter(DATA), method=method)


def test_the_methods_rank_as_promised_on_unseen_data():
    results = [*map(pruned_blocks, METHODS), jaxsparse.prune(BLOCKS, 0.5)]
    admm, sparsegpt, wanda, magnitude = (error(unrolled, BLOCKS, x, HELD_OUT) for x in results)
    assert admm < 0.7 * sparsegpt
    assert sparsegpt < 0.9 * min(wanda, magnitude)
    assert {np.count_nonzero(w) for w in jax.tree.leaves(results)} == {128}


def test_wanda_ranks_each_output_and_sees_the_pruned_layers_before_it():
    def wanda(weight, x):
        scores = np.abs(weight) * np.linalg.norm(x, axis=0)[:, None]
        return np.where(scores > np.median(scores, axis=0), weight, 0)

    x = np.concatenate(DATA)
    for layer, result in zip(BLOCKS, pruned_blocks("wanda")):
        up = wanda(layer["up"], x)
        down = wanda(layer["down"], np.tanh(x @ up))
        np.testing.assert_array_equal(result["up"], up)
        np.testing.assert_array_equal(result["down"], down)
        x = block(x, up, down)


@pytest.mark.parametrize(("run", "width"), [(4, 136), (128, 402)])
def test_sparsegpt_is_optimal_brain_surgeon_in_order(run, width):
    x, weight = correlated(6, 512, width), normal(7, width, 6)
    hessian = (x.T @ x).astype(float)
    hessian += 0.01 * np.diag(hessian).mean() * np.eye(width)
    inverses = [np.linalg.solve(hessian[i:, i:], np.eye(width - i)[0]) for i in range(width)]
    expected = weight.astype(float)
    for i in range(width):
        if i % run == 0:
            costs = expected[i : i + run] ** 2 / [[row[0]] for row in inverses[i : i + run]]
            kept = costs > np.median(costs, axis=0 if run == 4 else None)
        expected[i:] -= np.outer(inverses[i] / inverses[i][0], expected[i] * ~kept[i % run])
    pattern = "2:4" if run == 4 else "unstructured"
    result = jaxsparse.prune(
        {"kernel": weight}, 0.5, pattern=pattern, model=linear, data=[x], method="sparsegpt"
    )
    np.testing.assert_allclose(result["kernel"], expected, atol=2e-3)


def test_admm_is_near_the_best_of_all_masks():
    x, weight = correlated(8, 4096, 8), normal(9, 8, 24)
    result = jaxsparse.prune({"kernel": weight}, pattern="2:4", model=linear, data=[x])
    pairs = list(itertools.combinations(range(4), 2))
    masks = [[*first, *(4 + i for i in second)] for first in pairs for second in pairs]
    least = np.min([np.linalg.lstsq(x[:, kept], x @ weight)[1] for kept in masks], axis=0).sum()
    assert np.sum((x @ (result["kernel"] - weight)) ** 2) < 1.25 * least


def test_a_layer_makes_up_for_the_error_before_it():
    def model(params, x):
        return x @ params["first"] @ params["second"]

    params = {"first": normal(1, 16, 16), "second": normal(2, 16, 16)}
    groups = [{"param_filter": "first", "sparsity": 0.7}, {"sparsity": 0.0}]
    result = jaxsparse.prune(params, groups, model=model, data=DATA)
    uncorrected = result | {"second": params["second"]}
    assert error(model, params, result, HELD_OUT) < 0.9 * error(
        model, params, uncorrected, HELD_OUT
    )


def test_outputs_that_the_next_layer_ignores_give_up_their_weights():
    def model(params, x):
        return jnp.tanh(x @ params["kernel"]) @ params["head"]

    params = LAYER | {"head": normal(3, 16, 16) * (np.arange(16) < 8)[:, None]}
    result = jaxsparse.prune(params, 0.5, param_filter="kernel", model=model, data=DATA)
    assert np.count_nonzero(result["kernel"][:, :8]) > 1.5 * np.count_nonzero(
        result["kernel"][:, 8:]
    )
    assert result["head"] is params["head"]


def scanned(params, x):
    step = jax.checkpoint(lambda x, layer: (block(x, layer["up"], layer["down"]), None))
    return jax.lax.scan(step, x, params)[0]


def looped(params, x):
    return jax.lax.fori_loop(0, 3, lambda i, x: block(x, params["up"][i], params["down"][i]), x)


@pytest.mark.parametrize("model", [jax.jit(scanned), looped], ids=["scan", "fori_loop"])
def test_stacked_layers_come_out_as_unrolled_ones(model):
    def stack(layers):
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)

    result = jaxsparse.prune(stack(BLOCKS), 0.5, model=model, data=DATA)
    for name, expected in stack(pruned_blocks("admm")).items():
        np.testing.assert_allclose(result[name], expected, atol=1e-4)


def test_a_weight_with_several_uses_is_fitted_to_all_of_them():
    def recurrent(params, xs):
        step = lambda state, x: (jnp.tanh(state @ params["kernel"]) + x, state)  # noqa: E731
        return jax.lax.scan(step, jnp.zeros_like(xs[0]), xs)[1]

    xs = np.stack([*DATA, DATA[0]])
    result = jaxsparse.prune(LAYER, 0.5, model=recurrent, data=[xs], method="wanda")
    states = recurrent(LAYER, xs).reshape(-1, 16)
    expected = jaxsparse.prune(LAYER, 0.5, model=linear, data=[states], method="wanda")
    np.testing.assert_array_equal(result["kernel"], expected["kernel"])


def test_batches_may_differ_in_shape_and_hold_static_values():
    def model(params, batch):
        return linear(params, batch["x"] if batch["plain"] else -batch["x"])

    x = np.concatenate(DATA)
    data = [{"x": x[:200], "plain": True}, {"x": -x[200:], "plain": False}]
    result = jaxsparse.prune(LAYER, 0.5, model=model, data=data)
    expected = jaxsparse.prune(LAYER, 0.5, model=linear, data=DATA)
    np.testing.assert_allclose(result["kernel"], expected["kernel"], atol=1e-4)


def convolution(numbers, groups=1):
    def model(params, x):
        return jax.lax.conv_general_dilated(
            x, params["kernel"], (2,), "SAME", None, None, ("NHC", numbers, "NHC"), groups
        )

    return model


def einsum(formula, shape):
    return lambda params, x: jnp.einsum(formula, x.reshape(-1, *shape), params["kernel"])


# name: (model, the weight's shape, its input axis)
PRODUCTS = {
    "convolution": (convolution("OIH"), (6, 16, 3), 1),
    "grouped": (convolution("HIO", groups=2), (3, 8, 6), 1),
    "heads": (einsum("td,hdk->thk", (16,)), (2, 16, 3), 1),
    "experts": (einsum("ted,ked->etk", (2, 8)), (5, 2, 8), 2),
}


def cases(quick, *choices):
    """Every combination, of which only the `quick` ones run by default."""
    return [
        pytest.param(*case, marks=[] if case in quick else [pytest.mark.slow])
        for case in itertools.product(*choices)
    ]


@pytest.mark.parametrize(
    ("kind", "method"), cases([("grouped", "admm"), ("experts", "admm")], PRODUCTS, METHODS[:2])
)
def test_convolutions_and_einsums(kind, method):
    model, shape, axis = PRODUCTS[kind]
    params, x = {"kernel": normal(1, *shape)}, HELD_OUT.reshape(-1, 8, 16)
    data = [np.reshape(DATA, (-1, 8, 16))]
    result = jaxsparse.prune(params, pattern="2:4", model=model, data=data, method=method)
    fours = np.moveaxis(result["kernel"], axis, -1).reshape(-1, 4)
    assert (np.count_nonzero(fours, axis=1) == 2).all()
    plain = jaxsparse.prune(params, pattern="2:4", layout=jaxsparse.layouts(model, params, x))
    assert error(model, params, result, x) < 0.7 * error(model, params, plain, x)


BALANCED = {"algorithm": "rigl", "update": {"freq": 1}, "balance_in_groups": 2}
# name: (options, the shape of the kept entries, the axes to count along, the possible counts)
PATTERNS = {
    "blocks": ({"pattern": "4x2"}, (4, 4, 8, 2), (1, 3), {0, 8}),
    "channel": ({"pattern": "channel"}, (16, 16), 0, {0, 16}),
    "fan_in": ({"pattern": "fan_in"}, (16, 16), 0, {8}),
    "balanced": (BALANCED, (2, 8, 16), (1, 2), {64}),
}


@pytest.mark.parametrize(("kind", "method"), cases([("blocks", "sparsegpt")], PATTERNS, METHODS))
def test_patterns(kind, method):
    options, shape, axes, counts = PATTERNS[kind]
    result = jaxsparse.prune(LAYER, 0.5, model=linear, data=DATA, method=method, **options)
    kept = np.asarray(result["kernel"]).reshape(shape) != 0
    assert set(kept.sum(axes).ravel()) == counts
    assert kept.sum() == 128


@pytest.mark.parametrize("distribution", ["erk", "global"])
def test_distributions_share_out_an_exact_total(distribution):
    def model(params, x):
        return 1000 * (x @ params["peaked"]) @ params["flat"]

    params = {"peaked": normal(1, 16, 16) ** 3, "flat": np.sign(normal(2, 16, 4))}
    options = {"distribution": distribution, "model": model, "data": DATA, "method": "wanda"}
    result = jaxsparse.prune(params, 0.7, **options)
    assert sum(map(np.count_nonzero, result.values())) == 96
    assert np.mean(result["flat"] != 0) > 1.3 * np.mean(result["peaked"] != 0)


@pytest.mark.parametrize("method", METHODS)
def test_poor_data_and_old_zeros(method):
    def prune(params, x):
        return jaxsparse.prune(params, 0.5, model=linear, data=[x], method=method)["kernel"]

    x = DATA[0]
    dead, one_row = x * (np.arange(16) > 2), np.tile(x[:1], (128, 1))
    for poor in dead, one_row, 0 * x, 1e-12 * x, 1e12 * x:
        result = prune(LAYER, poor)
        assert np.count_nonzero(result) == 128
        assert np.abs(result).max() < 3 * np.abs(LAYER["kernel"]).max()
    sparse = LAYER["kernel"] * (normal(1, 16, 16) > -0.5)
    result = np.asarray(prune({"kernel": sparse}, x))
    assert np.count_nonzero(result) == np.count_nonzero(result * sparse) == 128


def test_bfloat16_stays_and_an_embedding_goes_by_magnitude():
    def model(params, tokens):
        return params["table"][tokens] @ params["kernel"]

    params = {"table": jnp.bfloat16(HELD_OUT), "kernel": jnp.bfloat16(LAYER["kernel"])}
    result = jaxsparse.prune(params, 0.5, param_filter="*", model=model, data=[np.arange(128)])
    assert {(w.dtype.name, float(np.mean(w == 0))) for w in result.values()} == {("bfloat16", 0.5)}
    table, kept = np.abs(np.float32(params["table"])), np.asarray(result["table"] != 0)
    assert table[kept].min() >= table[~kept].max()


def test_a_model_with_no_gradient():
    def model(params, x):
        halve = functools.partial(jax.lax.while_loop, lambda y: y.max() > 1, lambda y: y / 2)
        return halve(x @ params["up"]) @ params["down"]

    result = jaxsparse.prune(BLOCKS[0], 0.5, model=model, data=DATA)
    assert [np.count_nonzero(w) for w in result.values()] == [128, 128]


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["linen", "nnx", "equinox"])
def test_frameworks(framework):
    if framework == "linen":
        import flax.linen as nn

        attention = nn.MultiHeadAttention(2)
        model = attention.apply
        params = attention.init(jax.random.key(0), DATA[0])
    elif framework == "nnx":
        nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
        graph, params = nnx.split(nnx.Linear(16, 8, rngs=nnx.Rngs(0)))
        model = lambda state, x: nnx.merge(graph, state)(x)  # noqa: E731
    else:
        import equinox as eqx

        params = eqx.nn.MLP(16, 8, 16, 1, key=jax.random.key(0))
        model = lambda network, x: jax.vmap(network)(x)  # noqa: E731
    result = jaxsparse.prune(params, 0.5, model=model, data=DATA)
    plain = jaxsparse.prune(params, 0.5)
    assert error(model, params, result, HELD_OUT) < 0.6 * error(model, params, plain, HELD_OUT)


@pytest.mark.slow
def test_sharded_weights_keep_their_sharding():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))
    sharding = jax.NamedSharding(mesh, jax.P(None, "x"))
    result = jaxsparse.prune(jax.device_put(LAYER, sharding), 0.5, model=linear, data=DATA)
    assert result["kernel"].sharding == sharding
    expected = jaxsparse.prune(LAYER, 0.5, model=linear, data=DATA)
    np.testing.assert_array_equal(result["kernel"], expected["kernel"])


@pytest.mark.slow
def test_float64_weights():
    with enable_x64():
        params, data = {"kernel": np.float64(LAYER["kernel"])}, np.float64(DATA)
        results = [jaxsparse.prune(params, 0.5, model=linear, data=data, method=m) for m in METHODS]
        small = jaxsparse.quantize(results[0], "mxfp8", model=linear, data=data)
    for result in *results, small:
        assert result["kernel"].dtype == np.float64 and np.count_nonzero(result["kernel"]) == 128


def branching(params, x):
    return jax.lax.cond(x.sum() > 0, lambda: linear(params, x), lambda: x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": []}, "data: has no batches"),
        ({"data": None}, "data: is missing"),
        ({"data": {"x": DATA[0]}}, "data: got a dict"),
        ({"data": [DATA[0], DATA[0][:0]]}, "data: batch 1 is empty"),
        ({"data": [DATA[0], DATA[1] * np.inf]}, "data: batch 1 holds NaN"),
        ({"data": itertools.repeat(np.ones(16, "f"))}, "data: has more than 4096"),
        ({"model": lambda p, x: jnp.log(x) @ p["kernel"]}, "data: makes NaN .* 'kernel'"),
        ({"model": None}, "model: is missing"),
        ({"model": branching}, "model: does not multiply by 'kernel'"),
        ({"model": lambda p, x: x @ (2 * p["kernel"])}, "model: does not multiply by 'kernel'"),
        ({"model": None, "data": None, "method": "wanda"}, r"method: got 'wanda'.* needs model"),
        ({"method": "gptq"}, "method: unknown value 'gptq'"),
        ({"score": "random"}, "score: has no say"),
        ({"layout": "oi"}, "layout: makes 'kernel' 'oi', but model uses it as 'io'"),
    ],
)
def test_bad_calibration(options, message):
    with pytest.raises(ValueError, match=message):
        jaxsparse.prune(LAYER, 0.5, **{"model": linear, "data": DATA} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grads": {"kernel": np.ones(3)}}, r"grads: 'kernel' has shape \(3,\)"),
        ({"grads": (np.float32(1), LAYER)}, "grads: has '0', but params has 'kernel'"),
        ({"grads": LAYER["kernel"]}, "grads: has a bare array"),
        ({"grads": jax.grad}, "grads: got a function"),
        ({"grads": {"kernel": LAYER["kernel"] * np.nan}}, "grads: 'kernel' holds NaN"),
        ({"score": {"other": LAYER["kernel"]}}, "score: has no .* for 'kernel'"),
        ({"score": LAYER, "init_method": "topk"}, "score: and init_method"),
    ],
)
def test_bad_grads_and_scores_are_named_briefly(options, message):
    with pytest.raises(ValueError, match=message) as caught:
        jaxsparse.prune(LAYER, 0.5, **{"score": "saliency"} | options)
    assert len(str(caught.value)) < 200
