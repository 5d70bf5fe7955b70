"""Whatever undoes the masks, resets them or swaps their config stops the run, with the cause."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ENTRANCES, highest, like, mlp, normal, run, stepper

import jaxsparse
from jaxsparse import enforce, group, rigl, static

pytestmark = pytest.mark.usefixtures("without_persistent_cache")

RAMP = jaxsparse.gmp({"type": "cubic", "final": 0.9, "end": 40}, {"freq": 20})
HALVED_LATER = optax.scale_by_schedule(lambda step: jnp.where(step < 11, 1.0, 0.5))


@pytest.mark.parametrize(
    ("stage", "follower", "last_step"),
    [
        (RAMP, optax.scale(0.5), 21),
        (static(0.5), optax.add_noise(0.1, 0.5, key=0), 2),
        (jaxsparse.selective_grad(), optax.add_decayed_weights(-0.1), 2),
        (jaxsparse.compress("mx8", None), HALVED_LATER, 12 + 8),
        (jaxsparse.ste(0.5), optax.clip(1e-3), 4),
    ],
)
def test_what_follows_enforce(stage, follower, last_step):
    inside = optax.chain(stage, optax.adam(0.1))
    run(enforce(optax.chain(inside, follower)), mlp(), last_step, "bare")
    with pytest.raises(Exception, match=r"after jaxsparse.enforce. It goes outermost"):
        run(optax.chain(enforce(inside), follower), mlp(), last_step, "bare")


def test_a_wrapper_around_enforce_that_revives_weights_now_and_then():
    tx = optax.lookahead(enforce(optax.chain(static(0.75), optax.adam(0.1))), 6, 0.5)
    carry = optax.LookaheadParams.init_synced(mlp()), tx.init(mlp())
    step = jax.jit(stepper(tx, "bare"))
    with pytest.raises(Exception, match="It goes outermost"):
        for _ in range(7):
            carry = jax.block_until_ready(step(*carry, mlp()))


def test_an_injected_schedule_may_outlast_the_updates():
    ramp = optax.linear_schedule(0, 0.75, 6)
    tx = optax.inject_hyperparams(jaxsparse.gmp)(ramp, {"stop": 3})
    assert run(optax.chain(tx, optax.sgd(0.1)), mlp(), 5)[-1][0]["a"]["kernel"].any()


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_a_reset_state_is_refused(entrance):
    tx = optax.lookahead(optax.chain(RAMP, optax.adam(0.1)), 3, 0.5, reset_state=True)
    with pytest.raises(ValueError, match="Give reset_state=False"):
        run(tx, optax.LookaheadParams.init_synced(mlp()), 1, entrance, lambda p, i: p.fast)


def given(seed):
    return static(init_method={"a.kernel": highest(normal((16, 8), seed), 32)})


@pytest.mark.parametrize("entrance", ENTRANCES)
@pytest.mark.parametrize(
    ("saved", "resumed"),
    [
        (static(0.5), static(0.9)),
        (rigl(0.5, {"freq": 1, "stop": 2}), rigl(0.9, {"freq": 1, "stop": 2})),
        (jaxsparse.gmp([0, 0.5], {"stop": 2}), jaxsparse.gmp([0, 0.9], {"stop": 2})),
        (given(0), given(1)),
        (
            static(0.5, param_filter=lambda name, w: name == "a.kernel"),
            static(0.5, param_filter=lambda name, w: name.endswith("kernel")),
        ),
        (
            group({"a.kernel": static(0.5), "b.kernel": static(0.9)}),
            group({"b.kernel": static(0.5), "a.kernel": static(0.9)}),
        ),
    ],
)
def test_a_changed_config_stops_the_run(saved, resumed, entrance):
    carry = run(optax.chain(saved, optax.sgd(0.1)), mlp(), 1, entrance)[-1]
    step = jax.jit(stepper(optax.chain(resumed, optax.sgd(0.1)), entrance))
    with pytest.raises(Exception, match="does not fit this config"):
        for _ in range(8):
            carry = jax.block_until_ready(step(*carry, mlp()))


def test_another_level_is_refused_at_once_outside_jit_and_under_compact():
    with pytest.raises(ValueError, match="had another level"):
        static(0.9).update(mlp(), static(0.5).init(mlp()), mlp())
    saved, resumed = (jaxsparse.compact(rigl(s, {"freq": 2}), optax.sgd(1.0)) for s in (0.5, 0.75))
    with pytest.raises(ValueError, match=r"it keeps 64 of 'a.kernel', not 32"):
        resumed.update(mlp(), saved.init(mlp()), mlp())


def test_a_new_level_is_reached_at_the_next_update():
    saved, resumed = (optax.chain(rigl(s, {"freq": 1}), optax.sgd(0.1)) for s in (0.5, 0.875))
    _, state = stepper(resumed)(*run(saved, mlp(), 1)[-1], like(mlp(), 2))
    assert jaxsparse.masks(state)["a.kernel"].sum() == 16


CACHED_AND_EXPORTED = """
import sys, jax, jax.export, jax.numpy as jnp, optax, jaxsparse
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
tx = jaxsparse.enforce(optax.chain(jaxsparse.static(0.5), optax.zero_nans(), optax.sgd(0.1)))

@jax.jit
def train_step(params, state):
    updates, state = tx.update(params, state, params)
    return optax.apply_updates(params, updates), state

params = {"kernel": jnp.ones((4, 4))}
_, state = train_step(params, tx.init(params))
print(jax.export.export(train_step)(params, state).call(params, state)[0]["kernel"].sum())
"""


def test_enforce_is_cached_and_its_exported_check_gives_nan(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", CACHED_AND_EXPORTED, tmp_path])
    assert np.isnan(float(output)) and list(tmp_path.glob("jit_train_step*"))
