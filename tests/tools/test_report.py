import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import masks, mlp, normal, run
from matplotlib import pyplot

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
    assert a == ("a.kernel", (16, 8), "1: static channel", 0.25, 0.0, 1.0, None, 2, 32)
    assert b == ("b.kernel", (8, 12), "dense", None, 0.0, 0.25, "mx9", 0, 0)
    assert "apply_masks" in str(report(params, state))

    table = report(*jaxsparse.apply_masks(params, state))
    assert (table.rows[1].actual, table.rows[1].violations) == (0.25, 0)
    assert str(table).splitlines()[-2].split() == [
        "total,",
        "masked",
        "128",
        "25.0%",
        "25.0%",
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
    state = static(0.75).init({"small": normal((6, 8)), "large": normal((3000, 2))})
    figure = jaxsparse.plot_masks(state)
    large, small = (axes.images[0].get_array() for axes in figure.axes)
    pyplot.close(figure)
    np.testing.assert_array_equal(small, masks(state)["small"])
    assert large.shape == (1024, 2) and abs(large.mean() - 0.25) < 0.01
