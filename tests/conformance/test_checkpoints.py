import pathlib
import pickle
import re

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from helpers import assert_same_bits, like, masks, mlp, run, stepper, sweep
from table import TABLE, U, each

import jaxsparse

DATA = pathlib.Path(__file__).parents[1] / "data"


def through_flax(saved, target, _):
    return flax.serialization.from_bytes(target, flax.serialization.to_bytes(saved))


def through_orbax(saved, target, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "checkpoint", target)


@each("set", "compact")
@sweep("library", [through_flax, through_orbax], through_orbax)
def test_resuming_is_bit_identical(library, kind, tmp_path):
    tx = TABLE[kind](optax.adam(0.1))
    unbroken, step = run(tx, mlp(), 10), jax.jit(stepper(tx))
    other = like(mlp(), 5)
    carry = library(unbroken[5], (other, tx.init(other)), tmp_path)
    for i in range(6, 11):
        carry = step(*carry, like(other, i))
    assert_same_bits(carry, unbroken[10])


@sweep("library", [through_flax, through_orbax], through_flax)
@pytest.mark.parametrize(
    ("saved", "other"),
    [
        (jaxsparse.rigl(0.5, U), jaxsparse.static(0.5)),
        (jaxsparse.rigl(0.5, U), jaxsparse.rigl(0.5, U, pattern="2:4")),
        (jaxsparse.static(0.5), jaxsparse.static(0.5, param_filter="a.kernel")),
        (jaxsparse.static(0.5, param_filter="a.kernel"), jaxsparse.static(0.5)),
        (jaxsparse.selective_grad("a.kernel"), jaxsparse.selective_grad()),
        (jaxsparse.compress("mx8", "a.kernel"), jaxsparse.compress("mx8", "*.kernel")),
        (jaxsparse.compress("mx8", "*"), jaxsparse.compress("mx9", "*")),
    ],
)
def test_another_config_is_an_error(library, saved, other, tmp_path):
    with pytest.raises((ValueError, AttributeError)):
        state = library({"state": saved.init(mlp())}, {"state": other.init(mlp())}, tmp_path)
        other.update(mlp(), state["state"], mlp())
    with pytest.raises(ValueError, match="does not fit this config"):
        other.update(mlp(), saved.init(mlp()), mlp())


def fixture_setup():
    """Every kind of state. The numbers are exact, so they are the same on any machine."""
    ramp = (jnp.arange(64.0).reshape(8, 8) * 37 % 64 - 31.5) / 16
    params = {"a": {"kernel": ramp}, "b": {"kernel": ramp.T}, "c": {"kernel": -ramp}}
    tx = optax.chain(
        jaxsparse.group({"a.*": jaxsparse.set(0.5, U), "b.*": jaxsparse.ste([0.25, 0.5], U)}),
        jaxsparse.selective_grad("a.*", lambda w: w > -1),
        jaxsparse.compress("mxfp4", "b.*"),
        jaxsparse.compact(jaxsparse.rigl(0.75, U, param_filter="c.*"), optax.sgd(0.25, 0.5)),
    )
    return tx, params


def test_the_first_releases_state_still_resumes():
    tx, params = fixture_setup()
    target, step = (params, tx.init(params)), jax.jit(stepper(tx))
    expected = run(tx, params, 6, grads=lambda p, _: p)[-1]
    with ocp.StandardCheckpointer() as checkpointer:
        from_orbax = checkpointer.restore(DATA / "state_v1", target)
    from_flax = flax.serialization.from_bytes(target, (DATA / "state_v1.msgpack").read_bytes())
    from_pickle = pickle.loads((DATA / "state_v1.pickle").read_bytes())
    for carry in from_flax, from_orbax, from_pickle:
        assert [np.mean(mask) for mask in masks(carry[1]).values()] == [0.5, 0.5, 0.25]
        for _ in range(3):
            carry = step(*carry, params)
        assert_same_bits(carry, expected)


def test_the_changelogs_upgrade_steps_resume_a_run_of_the_first_release():
    """Its default filter took `shared` and not `PreNorm`, and it read `experts` as one layer."""
    steps = {}
    exec(
        re.search(r"```python\n(.*?)```", (DATA / "../../CHANGELOG.md").read_text(), re.S)[1], steps
    )
    ramp = jnp.arange(32.0).reshape(8, 4)
    params = {
        "shared": {"weight": ramp},
        "PreNorm": {"kernel": ramp},
        "experts": ramp.reshape(2, 4, 4),
    }
    sparsity = jaxsparse.rigl(
        0.5, U, param_filter=steps["filter_of_0_1"], layout={"experts": "wio"}
    )
    tx = optax.chain(sparsity, optax.sgd(0.25, 0.5))
    stored = (DATA / "defaults_v1.msgpack").read_bytes()
    carry = flax.serialization.from_bytes((params, tx.init(params)), stored)
    assert sorted(masks(carry[1])) == ["experts", "shared.weight"]
    expected = run(tx, params, 2, grads=lambda p, _: p)[-1]
    assert_same_bits(jax.jit(stepper(tx))(*carry, params), expected)
