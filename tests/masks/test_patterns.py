"""Patterns, distributions and layouts."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import first_mask, highest, masks, normal, run

import jaxsparse
from jaxsparse import rigl, sparsify, static

SHAPES = {"a": (16, 8), "b": (8, 24), "c": (16, 8)}
UNITS = {"unstructured": (1, 1), "2:4": (1, 1), "4x2": (4, 2), "channel": (-1, 1)}
SWEEP = itertools.product(
    ["static", "gmp", "set", "rigl", "ste"], UNITS, ["uniform", "erk", "global"]
)
QUICK = [("rigl", pattern, "uniform") for pattern in UNITS] + [("rigl", "4x2", "global")]


def units_of(mask, pattern):
    """One flag for each unit, after checking that no unit is split."""
    rows, columns = UNITS[pattern]
    blocks = mask.reshape(
        1 if rows < 0 else len(mask) // rows, -1, mask.shape[1] // columns, columns
    )
    np.testing.assert_array_equal(blocks.any((1, 3)), blocks.all((1, 3)))
    return blocks.any((1, 3))


@pytest.mark.parametrize(
    ("algorithm", "pattern", "distribution"),
    [pytest.param(*case, marks=[pytest.mark.slow] * (case not in QUICK)) for case in SWEEP],
)
def test_counts_and_structure_hold_after_every_update(algorithm, pattern, distribution):
    levels = [0.0, 0.25, 0.25, 0.5] if algorithm == "gmp" else [0.5] * 4
    options = {"algorithm": algorithm, "pattern": pattern, "distribution": distribution}
    options["layout"] = "io"
    options |= {} if algorithm == "static" else {"update": {"freq": 1}}
    spec = levels if algorithm == "gmp" else 0.5
    if pattern == "2:4" and distribution != "uniform":
        with pytest.raises(ValueError, match="nothing to share out"):
            sparsify(spec, **options)
        return
    params = {name: normal(shape, i) for i, (name, shape) in enumerate(SHAPES.items())}
    history = run(optax.chain(sparsify(spec, **options), optax.sgd(1.0)), params, 3)
    for level, (weights, state) in zip(levels, history):
        found = masks(state)
        assert found.keys() == SHAPES.keys()
        units = [units_of(mask, pattern) for mask in found.values()]
        if pattern == "2:4":
            units = [group for mask in units for group in mask.T.reshape(-1, 4)]
        elif distribution != "uniform":
            units = [np.concatenate([mask.ravel() for mask in units])]
        assert [u.sum() for u in units] == [round((1 - level) * u.size) for u in units]
        assert not any(np.asarray(weights[name])[~mask].any() for name, mask in found.items())
    moved = any((mask != masks(history[0][1])[name]).any() for name, mask in found.items())
    assert moved == (algorithm != "static")


@pytest.mark.parametrize(
    ("shapes", "name", "options", "as_inputs_last"),
    [
        ({"kernel": (8, 6)}, "kernel", {}, lambda x: x.T),
        ({"weight": (6, 8)}, "weight", {}, lambda x: x),
        ({"weight": (8, 6)}, "weight", {"axis": 0}, lambda x: x.T),
        ({"kernel": (3, 3, 8, 6), "bias": (6,)}, "kernel", {}, lambda x: x.swapaxes(2, 3)),
        ({"weight": (6, 8, 3, 3), "bias": (6, 1, 1)}, "weight", {}, lambda x: x.swapaxes(1, 3)),
        ({"query.kernel": (8, 2, 3), "query.bias": (2, 3)}, "query.kernel", {}, lambda x: x.T),
        (
            {"query.kernel": (5, 8, 2, 3), "out.kernel": (5, 2, 3, 8)},
            "query.kernel",
            {"param_filter": "query.*"},
            lambda x: x.swapaxes(1, 3),
        ),
        (
            {"query.kernel": (8, 4, 2), "out.kernel": (4, 2, 7)},
            "out.kernel",
            {},
            lambda x: x.reshape(8, 7).T,
        ),
        ({"weight": (5, 6, 8), "bias": (5, 6)}, "weight", {}, lambda x: x),
        ({"kernel": (8, 4, 4), "bias": (4, 4)}, "kernel", {}, lambda x: x.T),
        (
            {"kernel": (8, 4, 4), "bias": (4, 4), "stack.w": (2, 4, 4)},
            "kernel",
            {"stacked_axes": 1},
            lambda x: x.T,
        ),
        ({"w": (5, 8, 6)}, "w", {"stacked_axes": 1}, lambda x: x.swapaxes(1, 2)),
    ],
)
def test_n_of_m_runs_along_the_input_axis(shapes, name, options, as_inputs_last):
    params = {key: normal(shape) for key, shape in shapes.items()}
    pruned = np.asarray(jaxsparse.prune(params, pattern="1:4", **options)[name])
    groups = as_inputs_last(abs(np.asarray(params[name]))).reshape(-1, 4)
    expected = groups == groups.max(1, keepdims=True)
    np.testing.assert_array_equal(as_inputs_last(pruned != 0).reshape(-1, 4), expected)


def test_long_n_of_m_groups():
    weight = normal((64, 3))
    mask = first_mask(static(pattern="5:32", init_method="topk"), weight)
    expected = [highest(group, 5) for group in abs(np.asarray(weight)).T.reshape(-1, 32)]
    np.testing.assert_array_equal(mask.T.reshape(-1, 32), expected)


def test_n_of_m_honours_a_small_drop_fraction():
    tx = optax.chain(rigl(None, {"freq": 1}, 0.1, pattern="2:4"), optax.sgd(0.1))
    _, state = run(tx, {"kernel": normal((40, 50))}, 1)[-1]
    assert 0.05 < jaxsparse.metrics(state)["sparsity/changed"] <= 0.1


def test_blocks_and_channels_go_by_mean_magnitude():
    weight = normal((8, 12))
    size = abs(np.asarray(weight))
    blocks = first_mask(static(0.75, pattern="2x3", init_method="topk"), weight)
    np.testing.assert_array_equal(
        blocks[::2, ::3], highest(size.reshape(4, 2, 4, 3).sum((1, 3)), 4)
    )
    channels = first_mask(static(0.75, pattern="channel", init_method="topk"), weight.T, "weight")
    np.testing.assert_array_equal(channels.all(1), highest(size.sum(0), 3))


def kept_under_erk(level, params):
    found = jaxsparse.masks(static(level, distribution="erk").init(params))
    return [mask.sum() for mask in found.values()]


def test_erk_on_lenet():
    params = [jnp.ones(shape) for shape in [(784, 300), (300, 100), (100, 10)]]
    assert (
        kept_under_erk(0.9, params) == jax.jit(kept_under_erk)(0.9, params) == [18714, 6906, 1000]
    )


def test_erk_totals_are_exact_at_any_level():
    rng = np.random.default_rng(0)
    params = [jnp.ones(shape) for shape in [(301, 7), (3, 2), (50, 90), (301, 7), (11, 13)]]
    sizes, traced = np.array([p.size for p in params]), jax.jit(kept_under_erk)
    for level in [0.0, *rng.random(200).round(6)]:
        kept = np.array(traced(level, params))
        assert kept.sum() == round((1 - level) * sizes.sum())
        sparse = kept < sizes
        widths = np.array([sum(p.shape) for p in params])[sparse]
        assert (abs(kept[sparse] - widths * kept[sparse].sum() / max(widths.sum(), 1)) < 2).all()


def test_global_is_one_ranking():
    params = {"a": normal((10, 10)), "b": 3 * normal((5, 8), 1, jnp.bfloat16)}
    found = masks(static(0.6, distribution="global", init_method="topk").init(params))
    scores = np.concatenate([abs(np.asarray(w, np.float32)).ravel() for w in params.values()])
    np.testing.assert_array_equal(
        np.concatenate([m.ravel() for m in found.values()]), highest(scores, 56)
    )


@pytest.mark.parametrize(
    ("others", "options"), [({"bias": jnp.ones((4, 10))}, {}), ({}, {"stacked_axes": 1})]
)
def test_each_layer_of_a_stack_gets_its_share(others, options):
    stack = normal((4, 6, 10)) * jnp.array([1, 0.1, 0.01, 0.001]).reshape(4, 1, 1)
    params = {"stack": {"kernel": stack, **others}, "head": {"kernel": normal((3, 3))}}
    found = masks(static(0.75, init_method="topk", **options).init(params))
    assert found["stack.kernel"].sum((1, 2)).tolist() == [15] * 4
    assert found["head.kernel"].sum() == 2


def test_an_unclear_stack_is_named():
    with pytest.raises(ValueError, match="stack independent layers in 'experts'"):
        static(0.5).init({"experts": normal((4, 6, 10))})
    with pytest.raises(ValueError, match=r"stack independent layers.*'query.kernel'"):
        static(0.5).init(dict.fromkeys(["query.kernel", "out.kernel"], normal((4, 8, 8))))


def test_a_one_by_one_convolution_is_no_stack():
    params = {"weight": normal((4, 8, 1, 1)), "bias": normal((4, 1, 1))}
    kept = jaxsparse.prune(params, 0.5, axis=1)["weight"] != 0
    np.testing.assert_array_equal(kept, highest(abs(params["weight"]), 16))


def test_random_channels_do_not_favour_narrow_layers():
    params = {"narrow": normal((2, 200)), "wide": normal((500, 200))}
    tx = static(0.8, pattern="channel", distribution="global", layout="io")
    for mask in masks(tx.init(params)).values():
        assert 0.14 < mask.mean() < 0.26


@pytest.mark.slow
def test_gpt2(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    from safetensors.flax import load_file

    params = load_file(hub.hf_hub_download("openai-community/gpt2", "model.safetensors"))
    layers = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    matrices = {f"h.{i}.{layer}.weight" for i in range(12) for layer in layers}
    assert {n for n, w in params.items() if jaxsparse.default_filter(n, w)} == matrices

    half, nm = jaxsparse.prune(params, 0.5), jaxsparse.prune(params, pattern="2:4", axis=0)
    for name, weight in params.items():
        size = abs(np.asarray(weight))
        if name not in matrices:
            assert (half[name] == weight).all() and (nm[name] == weight).all()
            continue
        kept = np.asarray(half[name]) != 0
        assert kept.sum() == size.size // 2 and size[kept].min() >= size[~kept].max()
        groups, left = (abs(np.asarray(w)).T.reshape(-1, 4) for w in (weight, nm[name]))
        np.testing.assert_array_equal(np.sort(left), np.sort(groups) * np.array([[0, 0, 1, 1]]))
    for row in jaxsparse.report(half, axis=0).rows:
        if row.name in matrices:
            dead = int((np.asarray(half[row.name]) == 0).all(0).sum())
            assert (row.actual, row.dead_outputs) == (0.5, dead)
    jaxsparse.save(tmp_path / "gpt2.safetensors", nm)
    loaded = jaxsparse.load(tmp_path / "gpt2.safetensors")
    assert all((loaded[name] == weight).all() for name, weight in nm.items())
