import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import masks, mlp, normal, run, sweep

import jaxsparse
from jaxsparse import compact, rigl, static

U = {"freq": 2}
MATRICES_ONLY = optax.adamw(
    0.1, weight_decay=0.5, mask=lambda p: jax.tree.map(lambda w: w.ndim > 1, p)
)


CASES = [
    (static(0.8), optax.adam(0.1), "apply_updates"),
    (static(0.8, distribution="global"), optax.lion(0.1), "enforce"),
    (static(0.8, init_method="checkerboard"), optax.rprop(0.1), "apply_updates"),
    (rigl(0.75, {"freq": 1}), MATRICES_ONLY, "apply_updates"),
    (rigl(None, U, pattern="2:4"), optax.adagrad(0.1), "enforce"),
    (
        jaxsparse.set(0.5, U, pattern="2x2", distribution="erk"),
        optax.sgd(0.1, 0.9),
        "apply_updates",
    ),
    (
        jaxsparse.group({"a.kernel": rigl(0.75, U), "b.kernel": rigl(0.5, {"freq": 3})}),
        optax.chain(
            optax.clip_by_global_norm(1.0), optax.rmsprop(optax.linear_schedule(0, 0.1, 3))
        ),
        "apply_updates",
    ),
]


@sweep("case", range(len(CASES)), 0, 3, 4)
def test_equals_the_plain_chain(case):
    sparsifier, optimizer, entrance = CASES[case]
    plain, packed = (
        run(combine(sparsifier, optimizer), mlp(), 7, entrance, start_sparse=False)
        for combine in (optax.chain, compact)
    )
    for (expected, expected_state), (actual, state) in zip(plain, packed):
        chex.assert_trees_all_close(actual, expected, atol=1e-6)
        chex.assert_trees_all_equal(masks(state), masks(expected_state))


def test_other_stages_may_come_first_and_a_scaling_last():
    stages = jaxsparse.selective_grad(threshold=1), jaxsparse.compress("mx8", "a.kernel")
    scaling = optax.scale_by_schedule(optax.linear_schedule(0.5, 0.1, 3))
    plain, packed = (
        run(optax.chain(*stages, combine(static(0.5), optax.adam(0.1)), scaling), mlp(), 3)[-1][0]
        for combine in (optax.chain, compact)
    )
    chex.assert_trees_all_close(packed, plain, atol=1e-6)


def test_an_optimizer_that_was_not_called_is_refused():
    with pytest.raises(ValueError, match="optimizer: got <function adam"):
        compact(static(0.5), optax.adam)


def test_state_is_five_times_smaller_at_90_percent():
    params, adam = {"kernel": normal((200, 300)), "bias": jnp.ones(300)}, optax.adam(0.1)
    small, dense = (
        sum(leaf.nbytes for leaf in jax.tree.leaves(tx.init(params)))
        for tx in (compact(rigl(0.9, U), adam), adam)
    )
    assert 5 * small < dense


@pytest.mark.parametrize(
    ("sparsifier", "optimizer"),
    [
        (static(0.5), optax.contrib.muon(0.1)),
        (static(0.5), optax.adafactor(0.1)),
        (static(0.5), optax.sm3(0.1)),
        (static(0.5), optax.noisy_sgd(0.1, key=0)),
        (static(0.5), optax.chain(optax.clip_by_block_rms(1.0), optax.sgd(0.1))),
        (static(0.5), optax.chain(optax.adaptive_grad_clip(1.0), optax.sgd(0.1))),
        (static(0.5), optax.chain(optax.centralize(), optax.sgd(0.1))),
        (static(0.5), optax.chain(jaxsparse.compress("mx8", "*"), optax.sgd(0.1))),
        (rigl(0.5, U), optax.rprop(0.1)),
        (rigl(0.5, U), optax.flatten(optax.adam(0.1))),
        (rigl(0.5, U), optax.MultiSteps(optax.adam(0.1), 2)),
        (rigl([0.5, 0.6], U), optax.adam(0.1)),
        (rigl(0.5, {"start": 2}), optax.adam(0.1)),
        (rigl(0.5, U, distribution="global"), optax.adam(0.1)),
        (jaxsparse.gmp([0, 0.5]), optax.adam(0.1)),
        (jaxsparse.ste(0.5), optax.adam(0.1)),
    ],
)
def test_refuses_what_it_cannot_match(sparsifier, optimizer):
    with pytest.raises(ValueError, match=r"Use optax.chain\(sparsifier, optimizer\)"):
        compact(sparsifier, optimizer).init(mlp())
