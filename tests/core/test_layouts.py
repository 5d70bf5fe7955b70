"""Real models' layouts: read from the program they are right, and a guess is right or refused."""

import re

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import highest, like, masks, mx_reference, normal, run, sweep

import jaxsparse

KEY = jax.random.key(0)
BOTH_FIXES = r"(?s)layout=jaxsparse.layouts\(function.*such as layout="


def gru():
    cell = eqx.nn.GRUCell(8, 4, key=KEY)
    return lambda cell, x: cell(x, x[:4]), cell, normal((8,))


def haiku_transposed(outputs):
    net = hk.without_apply_rng(hk.transform(lambda x: hk.Conv2DTranspose(outputs, 3)(x)))
    return net.apply, jax.eval_shape(net.init, KEY, normal((1, 4, 4, 8))), normal((1, 4, 4, 8))


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x = nn.Dense(12, use_bias=False, name="wi")(x)
        return nn.Dense(8, use_bias=False, name="wo")(x), None


def linen(model):
    return model.apply, jax.eval_shape(model.init, KEY, normal((2, 4, 8))), normal((2, 4, 8))


class MaxText(nn.Module):
    @nn.compact
    def __call__(self, x):
        stack = nn.scan(nn.remat(Layer), {"params": 1}, split_rngs={"params": True}, length=3)
        return stack(name="layers")(x, None)[0]


def plain(shapes, function):
    return function, {name: jnp.zeros(shape) for name, shape in shapes.items()}, normal((2, 4, 8))


def einsum(name, shape, formula, **others):
    return plain({name: shape} | others, lambda p, x: jnp.einsum(formula, x, p[name]))


def stack(name, shape):
    def forward(p, x):
        return jax.lax.scan(lambda x, w: (x @ w, None), x, p[name].reshape(-1, 8, 8))[0]

    return plain({name: shape}, forward)


GPT2 = {"attn.c_attn.weight": (8, 24), "attn.c_attn.bias": (24,), "attn.c_proj.bias": (8,)}
# name: (a model, one of its weights, that weight's layout)
MODELS = {
    "gru": (gru, "weight_ih", "oi"),
    "square_gru": (gru, "weight_hh", "oi"),
    "haiku_transposed": (lambda: haiku_transposed(4), "conv2_d_transpose.w", "wwoi"),
    "haiku_square": (lambda: haiku_transposed(8), "conv2_d_transpose.w", "wwoi"),
    "maxtext": (lambda: linen(MaxText()), "layers.wi.kernel", "iso"),
    "gemma": (lambda: einsum("q_einsum.w", (4, 8, 4), "btd,ndh->btnh"), "q_einsum.w", "oio"),
    "keras": (
        lambda: einsum("attention_output.kernel", (4, 8, 4), "bnh,nhd->bd"),
        *("attention_output.kernel", "iio"),
    ),
    "two_inputs": (lambda: linen(nn.DenseGeneral(4, axis=(-2, -1))), "kernel", "iio"),
    "attention": (lambda: linen(nn.MultiHeadDotProductAttention(2)), "out.kernel", "iio"),
    "gpt2": (
        lambda: einsum("attn.c_proj.weight", (8, 8), "btd,de->bte", **GPT2),
        *("attn.c_proj.weight", "io"),
    ),
    "unnamed": (lambda: einsum("mixer", (4, 8), "btd,ed->bte"), "mixer", "oi"),
    "conv_in_path": (lambda: stack("conv_blocks.mlp.kernel", (4, 8, 8)), None, "sio"),
    "three_by_three": (lambda: stack("experts.kernel", (3, 3, 8, 8)), None, "ssio"),
}
GUESSED = ("gru", "square_gru", "attention")


def as_matrices(array, letters):
    """(layers, inputs, outputs), written apart from the package's own."""
    axes = [[k for k, letter in enumerate(letters) if letter in role] for role in ("s", "wi", "o")]
    sizes = [int(np.prod([array.shape[k] for k in role])) for role in axes]
    return np.asarray(array).transpose([k for role in axes for k in role]).reshape(sizes)


def named(tree):
    leaves = jax.tree.leaves_with_path(tree)
    names = (jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves)
    return {name.removeprefix("params."): leaf for name, (_, leaf) in zip(names, leaves)}


def expected_mask(sizes, pattern):
    if pattern == "2:4":
        groups = sizes.swapaxes(1, 2).reshape(-1, 4)
        kept = groups >= np.sort(groups)[:, 2:3]
        return kept.reshape(sizes.swapaxes(1, 2).shape).swapaxes(1, 2)
    if pattern == "channel":
        outputs = [highest(layer.sum(0), layer.shape[1] // 2) for layer in sizes]
        return np.broadcast_to(np.array(outputs)[:, None], sizes.shape)
    return np.array([highest(layer, layer.size // 2) for layer in sizes])


@sweep("pattern", ["2:4", "channel", "unstructured"], "2:4")
@pytest.mark.parametrize("model", MODELS)
def test_right_with_layouts_and_right_or_refused_without(model, pattern):
    make, name, letters = MODELS[model]
    function, params, x = make()
    params = like(params, 0)
    name, layouts = name or next(iter(params)), jaxsparse.layouts(function, params, x)
    assert layouts[name] == letters
    expected = expected_mask(as_matrices(abs(named(params)[name]), letters), pattern)

    def kept(**options):
        tx = jaxsparse.static(
            0.5, param_filter=name, init_method="topk", pattern=pattern, **options
        )
        return as_matrices(masks(tx.init(params))[name], letters)

    np.testing.assert_array_equal(kept(layout=layouts), expected)
    try:
        guessed = kept()
    except ValueError as error:
        assert model not in GUESSED and re.search(BOTH_FIXES, str(error))
    else:
        np.testing.assert_array_equal(guessed, expected)


@pytest.mark.parametrize("letters", ["oio", "iso", "ioi", "iio"])
def test_the_other_stages_and_files_follow_a_layout(letters, tmp_path):
    params = {"p": normal((4, 6, 8))}
    matrices = as_matrices(params["p"], letters)
    tx = optax.chain(jaxsparse.compress("mxfp4", "p", 8, layout=letters), optax.sgd(0.0))
    rounded, state = run(tx, params, 1)[-1]
    expected = mx_reference(matrices, "mxfp4", axis=1, block=8)
    np.testing.assert_array_equal(as_matrices(rounded["p"], letters), expected)
    jaxsparse.save(tmp_path / "file", rounded, state)
    np.testing.assert_array_equal(jaxsparse.load(tmp_path / "file")["p"], rounded["p"])

    trainable = jaxsparse.selective_grad(threshold=1, layout=letters).init(params).trainable["p"]
    outliers = abs(matrices) >= abs(matrices).std(2, ddof=1, keepdims=True)
    np.testing.assert_array_equal(as_matrices(trainable, letters), outliers)


def test_the_default_filter_goes_by_the_program():
    shapes = {"table": (5, 8), "norm_like": (8, 8), "unused": (8, 8), "lm_head.kernel": (8, 5)}

    def forward(p, tokens):
        return p["table"][tokens] @ p["norm_like"] @ p["lm_head.kernel"]

    params = {name: normal(shape) for name, shape in shapes.items()}
    layouts = jaxsparse.layouts(forward, params, jnp.arange(3))
    assert layouts == {"table": "eo", "norm_like": "io", "lm_head.kernel": "io"}
    assert list(masks(jaxsparse.sparsify(0.5, layout=layouts).init(params))) == ["norm_like"]


def test_the_default_filter_loses_no_weight_that_the_program_hides():
    function, params, x = linen(nn.RNN(nn.OptimizedLSTMCell(4)))  # it concatenates its gates
    assert list(jaxsparse.layouts(function, params, x).values()) == ["io"] * 8

    def forward(p, tokens):
        x = jax.nn.one_hot(tokens, 5) @ p["embedding"] + p["latents"] @ p["q"]
        mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
        return jax.shard_map(jnp.dot, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(x, p["w"])

    params = {"embedding": normal((5, 8)), "latents": normal((3, 8))}
    params |= {"q": normal((8, 8)), "w": normal((8, 8))}
    layouts = jaxsparse.layouts(forward, params, jnp.arange(3))
    assert list(masks(jaxsparse.static(0.5, layout=layouts).init(params))) == ["q", "w"]


def test_three_scanned_convolutions_are_not_taken_for_one():
    with pytest.raises(ValueError, match=BOTH_FIXES):
        jaxsparse.static(0.5).init({"Conv_0": {"kernel": normal((3, 3, 3, 4, 4))}})


def test_globs_in_a_config_correct_some_weights_and_leave_the_rest():
    params = {"a": {"kernel": normal((8, 4))}, "b": {"kernel": normal((4, 8))}}
    config = {"sparsity": {"pattern": "2:4", "layout": {"b/*": "OI"}}}
    found = masks(jaxsparse.from_config(config).init(params))
    assert (found["a.kernel"].T.reshape(-1, 4).sum(1) == 2).all()
    assert (found["b.kernel"].reshape(-1, 4).sum(1) == 2).all()


def test_the_true_axis_of_a_transposed_convolution():
    params = like(haiku_transposed(4)[1], 0)
    (mask,) = masks(jaxsparse.static(0.5, pattern="channel", axis=-1).init(params)).values()
    assert mask.all((0, 1, 3)).sum() == mask.any((0, 1, 3)).sum() == 2


def test_a_stack_along_another_axis_is_not_taken_for_a_leading_one():
    with pytest.raises(ValueError, match=BOTH_FIXES):
        jaxsparse.static(0.5, stacked_axes=1).init(like(linen(MaxText())[1], 0))


def test_a_layout_that_confirms_the_guess_keeps_the_checkpoints_key():
    params = {"stem": {"kernel": normal((3, 3, 4, 4))}}
    state = jaxsparse.static(0.5, layout="wwio").init(params)
    assert list(state.settings) == ['{"rules": [{"algorithm": "static"}]}']
    with pytest.raises(ValueError, match="does not fit this config"):
        jaxsparse.static(0.5, layout="ssio").update(params, state, params)
