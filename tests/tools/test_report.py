import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import masks, mlp, mx_reference, normal, run, stepper
from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg

import jaxsparse
from jaxsparse import group, report, rigl, static


@pytest.mark.parametrize("combine", [optax.chain, jaxsparse.compact])
def test_metrics(combine):
    tx = combine(
        group({"a.kernel": rigl(0.75, {"freq": 2}), "b.kernel": static(0.5)}), optax.sgd(1.0)
    )
    _, (_, before), _, (_, after) = run(tx, mlp(), 3)
    changed = (masks(before)["a.kernel"] != masks(after)["a.kernel"]).sum()
    assert changed and jax.tree.map(float, jax.jit(jaxsparse.metrics)(after)) == pytest.approx(
        {
            "sparsity/target/0_rigl": 0.75,
            "sparsity/target/1_static": 0.5,
            "sparsity/actual/a.kernel": 0.75,
            "sparsity/actual/b.kernel": 0.5,
            "sparsity/total": (96 + 48) / 224,
            "sparsity/changed": changed / 224,
        }
    )


def test_report_before_and_after_the_masks_apply():
    params = mlp()
    state = optax.chain(
        group({"b.*": None, "*.kernel": static(0.25, pattern="channel")}),
        jaxsparse.selective_grad("b.kernel", lambda w: jnp.arange(96).reshape(8, 12) < 24),
        jaxsparse.compress("mx9", "b.kernel"),
    ).init(params)
    _, a, _, b = report(params, state).rows
    assert a == (
        "a.kernel",
        (16, 8),
        "1: static channel",
        0.25,
        0.0,
        1.0,
        None,
        2,
        32,
        128,
        None,
        None,
    )
    assert b == ("b.kernel", (8, 12), "dense", None, 0.0, 0.25, "mx9", 0, 0, 96, None, None)
    assert "apply_masks" in str(report(params, state))

    table = report(*jaxsparse.apply_masks(params, state))
    assert table.rows[3].grid == "mx9"
    assert (table.rows[1].actual, table.rows[1].violations) == (0.25, 0)
    assert str(table).splitlines()[-2].split() == [
        "total,",
        "masked",
        "128",
        "25.0%",
        "25.0%",
        "96",
        "100.0%",
        "2",
    ]


def test_given_masks_are_their_own_target():
    params = {"a": jnp.eye(4), "b": jnp.eye(2)}
    rows = report(params, static(init_method="from_zeros").init(params)).rows
    assert [row.target for row in rows] == [0.75, 0.5]


def test_a_thousand_parameters_fit_a_screen():
    params = {f"block{i}": {"fc1": jnp.eye(4), "bias": jnp.ones(4)} for i in range(500)}
    table = report(params)
    assert "block*.fc1 (x500)" in str(table) and len(str(table).splitlines()) < 10
    assert len(table.rows) == 1000 and "block499.fc1" in table.text(fold=False)


def test_names_stay_text():
    params = {"<b>\x1b[2J$\\x$": normal((4, 4))}
    table = report(params)
    assert "\x1b" not in str(table) and "<b>" not in table._repr_html_()
    assert "&lt;b&gt;" in table._repr_html_()
    figure = jaxsparse.plot_masks(static(0.5).init({"$\\x$": normal((4, 4))}))
    figure.canvas.draw()  # as mathematics, this name would not parse
    pyplot.close(figure)


def test_plot_masks():
    params = {"a": {"kernel": normal((3000, 2))}, "b": {"weight": normal((6, 8))}}
    state = static(0.75).init(params)
    figure = jaxsparse.plot_masks(state)
    pyplot.close(figure)
    FigureCanvasAgg(figure).draw()
    tall, small = (axes.images[0].get_array() for axes in figure.axes)
    np.testing.assert_array_equal(small, masks(state)["b.weight"].T)
    np.testing.assert_array_equal(tall, masks(state)["a.kernel"].reshape(375, 8, 2).mean(1))
    assert (figure.axes[1].get_ylabel(), figure.axes[1].get_xlabel()) == ("inputs", "outputs")

    # Each tile has pixels of its own, and the two columns are not blended.
    box, pixels = figure.axes[0].get_window_extent(), np.asarray(figure.canvas.buffer_rgba())[::-1]
    half = pixels[
        int(box.y0) + 5 : int(box.y1) - 5, int(box.x0) + 5 : int(box.intervalx.mean()) - 2
    ]
    assert box.height > 375 and (half == half[:, :1]).all() and (half != half[:1]).any()


def test_plots_and_reports_use_the_layouts_of_the_rules():
    params = {"a": normal((4, 3, 8)), "b": normal((8, 12))}
    tx = group({"a": static(0.5, pattern="channel", layout="osi"), "b": static(0.5)})
    params, state = jaxsparse.apply_masks(params, tx.init(params))
    figure = jaxsparse.plot_masks(state)
    pyplot.close(figure)
    expected = masks(state)["a"].transpose(1, 2, 0).reshape(24, 4)
    np.testing.assert_array_equal(figure.axes[0].images[0].get_array(), expected)
    assert [axes.get_ylabel() for axes in figure.axes] == ["layers x inputs", "rows, as stored"]

    assert [row.dead_outputs for row in report(params, state).rows] == [6, None]
    assert [row.dead_outputs for row in report(params, state, layout={"b": "io"}).rows] == [6, 0]
    assert report(params, layout={"a": "osi"}).rows[0].dead_outputs == 6
    assert jax.jit(jaxsparse.metrics)(state, params)["sparsity/dead_outputs/a"] == 6


@pytest.mark.parametrize("combine", [optax.chain, jaxsparse.compact])
def test_metrics_count_real_zeros(combine):
    tx = combine(static(0.25, param_filter="a.kernel", pattern="channel"), optax.sgd(1.0))
    params, state = jaxsparse.apply_masks(mlp(), tx.init(mlp()))
    params["a"]["kernel"] = params["a"]["kernel"].at[0].set(0)
    found = jax.jit(jaxsparse.metrics)(state, params)
    assert found["sparsity/total"] == found["sparsity/actual/a.kernel"] == 38 / 128
    assert found["sparsity/model"] == pytest.approx(38 / 244)
    assert found["sparsity/dead_outputs"] == found["sparsity/dead_outputs/a.kernel"] == 2


def test_a_sweep_has_figures_for_each_run():
    def start(level):
        return jaxsparse.apply_masks(mlp(), static(level).init(mlp()))

    params, state = jax.vmap(start)(jnp.array([0.25, 0.5, 0.75]))
    for found in jaxsparse.metrics(state), jaxsparse.metrics(state, params):
        assert {figure.shape for figure in found.values()} == {(3,)}
        for key in "total", "target/0_static", "actual/b.kernel":
            np.testing.assert_allclose(found[f"sparsity/{key}"], [0.25, 0.5, 0.75], rtol=1e-6)
    with pytest.raises(ValueError, match="3 runs that differ"):
        report(params, state)


@pytest.mark.parametrize("combine", [optax.chain, jaxsparse.compact])
def test_a_pmapped_state_reads_like_one_copy(combine):
    tx = optax.chain(jaxsparse.compress("mx8", "b.kernel"), combine(static(0.5), optax.sgd(0.1)))
    copies = jax.tree.map(lambda x: np.stack([x, x]), mlp())
    params, state = jax.pmap(stepper(tx))(copies, jax.pmap(tx.init)(copies), copies)
    one, one_state = jax.tree.map(lambda x: np.asarray(x)[0], (params, state))
    assert report(params, state).rows == report(one, state).rows == report(one, one_state).rows
    assert jaxsparse.metrics(state, params)["sparsity/total"].tolist() == [0.5, 0.5]
    np.testing.assert_array_equal(masks(state)["a.kernel"][1], masks(one_state)["a.kernel"])
    pyplot.close(jaxsparse.plot_masks(state))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_subnormals_are_no_zeros(dtype):
    tiny = jnp.finfo(dtype).smallest_subnormal
    params = {"kernel": jnp.asarray(np.array([[tiny, 0], [-tiny, -0.0]], dtype))}
    (row,) = report(params).rows
    assert (row.actual, row.kept, row.dead_outputs) == (0.5, 2, 1)
    assert jaxsparse.metrics(jaxsparse.sparsify(None).init(params), params)["sparsity/model"] == 0.5


@pytest.mark.parametrize(("n", "m"), [(2, 4), (1, 4), (3, 4), (4, 8), (1, 8), (5, 16)])
def test_patterns_are_found_from_the_values(n, m):
    values = np.asarray(normal((64 // m, m, 32)))
    weight = np.where(values.argsort(1) < n, values, 0).reshape(64, 32)
    assert report({"kernel": weight}).rows[0].pattern == f"{n}:{m}"
    assert report({"weight": weight.T}).rows[0].pattern == f"{n}:{m}"
    weight[:m, 0] = 1  # one group is enough to break it
    assert report({"kernel": weight}).rows[0].pattern is None


def test_grids_are_found_from_the_values():
    weight = np.asarray(normal((64, 32))) * (np.arange(64) % 4 < 2)[:, None]
    params = {
        "a": {"kernel": mx_reference(weight, "mxfp4")},
        "b": {"kernel": mx_reference(weight, "mxfp8").astype(jnp.bfloat16)},
        "c": {"kernel": mx_reference(weight, "mxfp4", block=16)},
        "d": {"kernel": weight.astype(jnp.bfloat16)},
        "e": {"weight": weight},  # 2:4 along its outputs
        "f": {"kernel": normal((1, 1, 8, 8), dtype=jnp.bfloat16)},
        "g": {"kernel": mx_reference(weight * 2.0**-16, "mxfp4").astype(jnp.float16)},
    }
    found = [(row.pattern, row.grid) for row in report(params).rows]
    grids = ["mxfp4", "mxfp8", "mxfp4/16", None]
    assert found == [
        *(("2:4", grid) for grid in grids),
        (None, None),
        (None, None),
        ("2:4", "mxfp4"),
    ]
    assert "2:4 mxfp4" in str(report(params))


def test_dense_vectors_fold_away():
    params = {f"n{i}": {"scale": jnp.ones(4), "kernel": jnp.eye(4)} for i in range(8)}
    state = static(0.5, param_filter=["*.kernel", "n0.scale"]).init(params)
    text = str(report(params, state))
    assert "(7 dense vectors)" in text and "n0.scale" in text and "n1.scale" not in text
    assert "n1.scale" in report(params, state).text(fold=False)


def test_metrics_on_a_mesh():
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))
    sharding = jax.NamedSharding(mesh, jax.P(None, "x"))
    params = {"kernel": jax.device_put(normal((8, 16)), sharding)}
    params, state = jaxsparse.apply_masks(params, static(0.25, pattern="channel").init(params))
    found = jaxsparse.metrics(state, params)
    assert (found["sparsity/model"], found["sparsity/dead_outputs"]) == (0.25, 4)
