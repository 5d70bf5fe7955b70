"""Each algorithm against NumPy, or against a case worked by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ENTRANCES, first_mask, highest, like, masks, mlp, normal, run, stepper, sweep

import jaxsparse
from jaxsparse import dynamic, gmp, group, rigl, sparsify, static, ste


def with_sgd(tx):
    return optax.chain(tx, optax.sgd(0.1))


def counts(history, name="kernel"):
    return [int(masks(state)[name].sum()) for _, state in history]


@pytest.mark.parametrize("entrance", ENTRANCES)
@pytest.mark.parametrize("freq", [1, 3])
def test_rigl_matches_numpy(entrance, freq):
    params = {"kernel": normal((20, 30))}
    tx = optax.chain(rigl(0.8, {"freq": freq}, 0.25), optax.sgd(0.1, momentum=0.9))
    history = run(tx, params, 7, entrance)
    mask = masks(history[0][1])["kernel"]
    w, momentum, newborn = np.asarray(params["kernel"]) * mask, 0, np.zeros_like(mask)
    for step, (actual, state) in enumerate(history[1:], 1):
        g, new = np.asarray(like(params, step)["kernel"]), mask
        if step % freq == 0:
            kept = highest(np.where(newborn, np.inf, np.where(mask, abs(w), -1)), 90)
            new = highest(np.where(kept, np.inf, abs(g)), 120)
        momentum = (0.9 * momentum + g) * mask * new
        w, newborn, mask = (w - 0.1 * momentum) * mask * new, new & ~mask, new
        np.testing.assert_array_equal(masks(state)["kernel"], mask)
        np.testing.assert_allclose(actual["kernel"], w, atol=1e-5)
        np.testing.assert_allclose(optax.tree.get(state, "trace")["kernel"], momentum, atol=1e-5)


@pytest.mark.parametrize("entrance", ENTRANCES)
@pytest.mark.parametrize("decay", [0, 0.5])
def test_ste_matches_masking_dense_weights(entrance, decay):
    params = {"kernel": normal((10, 10))}
    history = run(optax.chain(ste(0.7, decay=decay), optax.sgd(0.2, 0.9)), params, 6, entrance)
    dense, momentum = np.asarray(params["kernel"]), 0
    mask = start = highest(abs(dense), 30)
    for step, (actual, _) in enumerate(history[1:], 1):
        momentum = 0.9 * momentum + like(params, step)["kernel"] + decay * ~mask * dense
        mask, dense = highest(abs(dense), 30), dense - 0.2 * momentum
        np.testing.assert_allclose(actual["kernel"], dense * mask, atol=1e-5)
        np.testing.assert_array_equal(actual["kernel"] != 0, mask)
    assert (mask & ~start).any()


@pytest.mark.parametrize(
    ("score", "reference"),
    [
        ("magnitude", lambda w, g: abs(w)),
        ("saliency", lambda w, g: abs(w * g)),
        (lambda layer: -layer.weights, lambda w, g: -w),
    ],
)
def test_scores(score, reference):
    params = {"kernel": normal((10, 10))}
    grads = like(params, 1)
    expected = highest(reference(params["kernel"], grads["kernel"]), 40)
    for algorithm in gmp, ste:
        _, state = run(with_sgd(algorithm([0, 0.6], score=score)), params, 1)[-1]
        np.testing.assert_array_equal(masks(state)["kernel"], expected)
    pruned = jaxsparse.prune(params, 0.6, score=score, grads=grads)
    np.testing.assert_array_equal(pruned["kernel"], params["kernel"] * expected)


def test_gmp_by_random_score_never_regrows():
    history = run(with_sgd(gmp([0, 0.3, 0.6], score="random")), {"kernel": normal((10, 10))}, 2)
    first, second = (masks(state)["kernel"] for _, state in history[1:])
    assert (first.sum(), second.sum(), (second & ~first).sum()) == (70, 40, 0)
    assert (first != highest(abs(normal((10, 10))), 70)).sum() > 20


def test_set_drops_the_smallest_and_grows_anywhere():
    params = {"kernel": normal((100, 100))}
    (w, before), (_, after) = run(with_sgd(jaxsparse.set(0.9, {"freq": 1}, 0.5)), params, 1)
    before, after = masks(before)["kernel"], masks(after)["kernel"]
    assert after.sum() == 1000 and after[highest(abs(w["kernel"]), 500)].all()
    rows, columns = np.nonzero(after & ~before)
    assert len(rows) > 450 and abs(rows.mean() - 49.5) < 5 and abs(columns.mean() - 49.5) < 5


@pytest.mark.parametrize("algorithm", ["set", "rigl"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_100_updates_keep_the_count(algorithm, dtype):
    tx = with_sgd(sparsify(0.5, algorithm=algorithm, update={"freq": 1}))
    assert set(counts(run(tx, {"kernel": normal((30, 33), dtype=dtype)}, 100))) == {495}


def test_a_newborn_weight_outlives_any_drop_fraction():
    history = run(with_sgd(rigl(0.9, {"freq": 1}, 1.0)), {"kernel": normal((20, 20))}, 2)
    first, second, third = (masks(state)["kernel"] for _, state in history)
    assert (second & ~first).any() and third[second & ~first].all()


@pytest.mark.parametrize(
    ("returns", "reference"),
    [
        (lambda layer: layer.grads, lambda g: highest(g, 25)),
        (lambda layer: jaxsparse.topk_mask(-layer.grads, layer.count), lambda g: highest(-g, 25)),
        (lambda layer: (layer.weights, layer.grads), lambda g: highest(g, 25)),
    ],
)
def test_dynamic_takes_scores_a_mask_or_a_pair(returns, reference):
    params = {"kernel": normal((10, 10))}
    _, state = run(with_sgd(dynamic(returns, 0.75, drop_fraction=1)), params, 1)[-1]
    np.testing.assert_array_equal(masks(state)["kernel"], reference(like(params, 1)["kernel"]))


@pytest.mark.parametrize(
    ("schedule", "level"),
    [
        ({"type": "linear", "init": 0.1, "slope": 0.13}, lambda t: min(0.1 + 0.13 * t, 1)),
        ({"type": "exp", "init": 0.2, "gamma": -0.1}, lambda t: 1 - 0.8 * np.exp(-0.1 * t)),
        ({"type": "power", "init": 0.9, "beta": 0.8}, lambda t: 0.9 * 0.8**t),
        (
            {"Type": "Cosine", "init": 0.8, "minimum": 0.2, "half_period": 5},
            lambda t: 0.5 + 0.3 * np.cos(np.pi * t / 5),
        ),
        ({"type": "cycling", "values": [0.2, 0.7]}, lambda t: [0.2, 0.7][t % 2]),
        (
            {"type": "cubic", "init": 0.1, "final": 0.8, "begin": 2, "end": 7},
            lambda t: 0.8 - 0.7 * np.clip((7 - t) / 5, 0, 1) ** 3,
        ),
        (optax.linear_schedule(0, 0.8, 8), lambda t: 0.1 * t),
    ],
)
def test_schedules(schedule, level):
    history = run(with_sgd(gmp(schedule)), {"kernel": normal((10, 10))}, 8)
    assert counts(history) == [round(100 * (1 - level(t))) for t in range(9)]


@pytest.mark.parametrize(
    ("update", "expected"),
    [
        ({"freq": 2, "start": 1, "stop": 5}, [100, 90, 90, 80, 80, 80]),
        ({"steps": [0, 4]}, [90, 90, 90, 90, 80, 80]),
        (lambda step: step % 3 == 2, [100, 100, 90, 90, 90, 80]),
    ],
)
def test_update_steps_use_up_a_list(update, expected):
    assert (
        counts(run(with_sgd(gmp([0.1, 0.2, 0.3], update)), {"kernel": normal((10, 10))}, 5))
        == expected
    )


def test_cubic_reaches_its_target_between_updates():
    tx = gmp({"type": "cubic", "final": 0.8, "end": 150}, {"freq": 100})
    assert counts(run(with_sgd(tx), {"kernel": normal((10, 10))}, 150)[149:]) == [23, 20]


def test_a_drop_fraction_list_starts_at_the_first_update():
    history = run(with_sgd(rigl(0.5, {"freq": 1}, [0.0, 0.5])), {"kernel": normal((10, 10))}, 2)
    changed = [float(jaxsparse.metrics(state)["sparsity/changed"]) for _, state in history]
    assert changed[1] == 0 < changed[2]


@pytest.mark.parametrize(("size", "level", "kept"), [(16, 0.5, 8), (100, 0.8, 20), (10, 0.27, 7)])
def test_counts_round(size, level, kept):
    assert first_mask(static(level, init_method="topk"), jnp.ones((size // 2, 2))).sum() == kept


@pytest.mark.slow
def test_large_counts_are_exact_for_constant_and_traced_levels():
    weight = jnp.ones((4099, 5003), jnp.bfloat16)
    assert first_mask(static(1 / 30), weight).sum() == round((1 - 1 / 30) * weight.size)
    count = jax.jit(lambda s, w: jaxsparse.masks(static(s).init(w))[""].sum())
    for level in 0.1, 0.9, 0.1234567:
        assert count(level, weight) == round((1 - level) * weight.size)


def test_pruning_twice_changes_nothing():
    once = jaxsparse.prune({"kernel": normal((5, 2))}, 0.27)
    np.testing.assert_array_equal(jaxsparse.prune(once, 0.27)["kernel"], once["kernel"])


def test_random_prunes_zeros_first():
    weight = normal((20, 20)) * highest(normal((20, 20), 1), 100)
    assert first_mask(static(0.5), weight)[np.asarray(weight) != 0].all()


def test_randomness_depends_on_seed_and_name_alone():
    weight = normal((20, 20))
    mask = first_mask(static(0.5, seed=3), weight)
    for seed in jax.random.key(3), jax.random.PRNGKey(3), np.int64(3):
        both = masks(static(0.5, seed=seed).init({"params": {"a": weight, "kernel": 2 * weight}}))
        np.testing.assert_array_equal(both["kernel"], mask)
    for other in both["a"], first_mask(static(0.5, seed=4), weight):
        assert 0.4 < (other == mask).mean() < 0.6


def test_given_masks_apply_even_with_a_late_start():
    params, ticket = mlp(), {"a/kernel": highest(normal((16, 8)), 32)}
    for tx in static(init_method=ticket), rigl(0.75, {"start": 5}, init_method=ticket):
        found = masks(tx.init(params))
        assert list(found) == ["a.kernel"]
        np.testing.assert_array_equal(found["a.kernel"], ticket["a/kernel"])


def test_init_method_may_be_a_function():
    weight = normal((6, 6))
    mask = first_mask(static(0.5, init_method=lambda layer: layer.weights > 0), weight)
    np.testing.assert_array_equal(mask, weight > 0)


def test_fine_tuning_keeps_the_zeros_of_prune():
    pruned = jaxsparse.prune(mlp(), pattern="2:4")
    tx = optax.chain(sparsify(init_method="from_zeros"), optax.adamw(0.1))
    tuned, state = run(tx, pruned, 3, "enforce", start_sparse=False)[-1]
    np.testing.assert_array_equal(tuned["a"]["kernel"] == 0, pruned["a"]["kernel"] == 0)
    assert jaxsparse.metrics(state)["sparsity/target/0_static"] == 0.5


def test_prune_goes_by_magnitude_with_a_ready_algorithm():
    params = mlp()
    pruned = jaxsparse.prune(params, group({"a.kernel": static(0.5)}))
    np.testing.assert_array_equal(
        pruned["a"]["kernel"] != 0, highest(abs(params["a"]["kernel"]), 64)
    )
    np.testing.assert_array_equal(pruned["b"]["kernel"], params["b"]["kernel"])


def test_rules_keep_their_own_update_steps():
    tx = group(
        {"a.kernel": gmp([0, 0.5, 0.75], {"freq": 2}), "b.kernel": gmp([0, 0.25], {"freq": 3})}
    )
    history = run(with_sgd(tx), mlp(), 4)
    assert counts(history, "a.kernel") == [128, 128, 64, 64, 32]
    assert counts(history, "b.kernel") == [96, 96, 96, 72, 72]


def test_layers_of_one_shape_are_ranked_as_if_alone():
    params = {name: normal((8, 8), i) for i, name in enumerate("xyz")}
    tx = with_sgd(jaxsparse.set(0.5, {"freq": 1}))
    together = masks(run(tx, params, 2, grads=lambda p, _: p)[-1][1])
    alone = masks(run(tx, {"y": params["y"]}, 2, grads=lambda p, _: p)[-1][1])
    np.testing.assert_array_equal(together["y"], alone["y"])


def loops(tx, params):
    """How many loops one step compiles."""
    step = jax.jit(stepper(tx)).lower(params, jax.eval_shape(tx.init, params), params)
    return step.compile().as_text().count(" while(")


def by_row(layer):
    return layer.weights * abs(layer.weights).sum(1, keepdims=True), layer.grads


@sweep("case", range(3), 0, 2)
def test_many_shapes_are_ranked_in_one_program_as_if_alone(case):
    sparsifier = [
        rigl(0.7, {"freq": 1}),
        gmp([0.5, 0.8, 0.2], score="random"),
        jaxsparse.dynamic(by_row, 0.7, {"freq": 1}, drop_fraction=0.5),
    ][case]
    shapes = [(3, 5), (9, 7), (8, 8), (2, 40), (11, 3), (4, 6)]
    params = {f"w{i}": jnp.round(normal(shapes[i % 6], i)) for i in range(19)}  # with ties
    tx, few = with_sgd(sparsifier), {name: params[name] for name in ("w9", "w18")}
    together, alone = (masks(run(tx, p, 2, grads=lambda p, _: p)[-1][1]) for p in (params, few))
    for name, mask in alone.items():
        np.testing.assert_array_equal(together[name], mask)
    # One ranking, in a loop over batches and a loop within each.
    assert loops(tx, params) == loops(tx, {"w0": params["w0"]}) + 2
    assert jax.jit(tx.init).lower(params).as_text().count("stablehlo.while") == 4


def test_rules_share_one_program_and_keep_their_own_levels_seeds_and_steps():
    params = {name: normal((8, 8), i) for i, name in enumerate("xyz")}
    rules = {
        name: jaxsparse.set(0.3 + 0.2 * i, {"freq": i + 1}, drop_fraction=0.8 - 0.2 * i, seed=i)
        for i, name in enumerate(params)
    }
    tx = with_sgd(jaxsparse.group(rules))
    together = run(tx, params, 3, grads=lambda p, _: p)
    alone = run(with_sgd(rules["y"]), {"y": params["y"]}, 3, grads=lambda p, _: p)
    for (_, state), (_, expected) in zip(together, alone):
        np.testing.assert_array_equal(masks(state)["y"], masks(expected)["y"])
    assert loops(tx, params) == loops(with_sgd(rules["y"]), params)


def test_a_function_runs_on_its_own_update_steps_alone():
    seen = []

    def noted(layer):
        jax.debug.callback(lambda step: seen.append(int(step)), layer.step)
        return layer.weights

    rules = {"a.kernel": jaxsparse.dynamic(noted, 0.5, {"steps": [3]}), "b.kernel": ste(0.5)}
    jax.block_until_ready(run(with_sgd(jaxsparse.group(rules)), mlp(), 4))
    assert seen == [3]


def test_a_function_is_traced_once_for_each_of_many_shapes():
    params = {f"w{i}": normal((4, 2 + i)) for i in range(6)}
    drawn, rng = [], np.random.default_rng(0)

    def draw(layer):
        drawn.append(rng.random(layer.mask.shape) < 0.5)
        return drawn[-1]

    found = masks(jaxsparse.static(0.5, init_method=draw).init(params))
    assert sorted(mask.tolist() for mask in drawn) == sorted(m.tolist() for m in found.values())


def test_levels_by_name_are_told_from_a_schedule():
    with pytest.raises(ValueError, match="a level for each layer"):
        rigl({"a.kernel": 0.9, "b.kernel": 0.5}, {"freq": 5})


def test_no_derivative_passes_a_pruned_gradient_that_is_zero():
    params = {"kernel": normal((4, 4))}
    tx = jaxsparse.static(0.5)
    state = tx.init(params)
    slopes = jax.grad(lambda g: tx.update({"kernel": g}, state, params)[0]["kernel"].sum())
    np.testing.assert_array_equal(jax.jit(slopes)(jnp.zeros((4, 4))), masks(state)["kernel"])


@sweep("entrance", ENTRANCES, "enforce")
def test_sweep_under_vmap_and_scan_equals_single_runs(entrance):
    params = mlp()

    def train(seed, level):
        tx = with_sgd(jaxsparse.set(level, {"freq": 2}, seed=seed))
        step = stepper(tx, entrance)
        start = params, tx.init(params)
        return jax.lax.scan(lambda c, _: (step(*c, params), None), start, length=5)[0][0]

    swept = jax.vmap(train)(jnp.arange(2), jnp.array([0.5, 0.75]))
    for i, level in enumerate([0.5, 0.75]):
        np.testing.assert_allclose(
            swept["a"]["kernel"][i], train(i, level)["a"]["kernel"], atol=1e-6
        )


def test_a_batched_state_ranks_only_on_update_steps():
    calls = []

    def update_mask(layer):
        jax.debug.callback(lambda step: calls.append(int(step)), layer.step)
        return layer.grads

    params = {"kernel": normal((2, 4, 4))}
    tx = with_sgd(dynamic(update_mask, 0.5, {"freq": 3}))
    state, step = jax.vmap(tx.init)(params), jax.jit(jax.vmap(stepper(tx)))
    for i in range(7):
        params, state = step(params, state, like(params, i))
    jax.effects_barrier()
    assert set(calls) == {3, 6}
