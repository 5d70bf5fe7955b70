"""The structure behind the speed. Each test fails without one of the workarounds in `_core/xla`.

`on_one_device` has its test in test_devices.py (no all-gather), and `anywhere` in
test_algorithms.py (a batched state ranks only on update steps). `zero_unless` changes machine code
alone, which only `benchmarks.speed steps` shows.
"""

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import ENTRANCES, stepper

import jaxsparse

PARAMS = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(256, 256)] * 3 + [(256, 512)] * 3]


def compiled_step(tx, entrance, params):
    """The program, and its scratch memory in units of the parameters."""
    step = jax.jit(stepper(tx, entrance), donate_argnums=(0, 1))
    compiled = step.lower(params, jax.eval_shape(tx.init, params), params).compile()
    return compiled, compiled.memory_analysis().temp_size_in_bytes / sum(4 * p.size for p in params)


@pytest.mark.parametrize("entrance", ENTRANCES)
@pytest.mark.parametrize(
    ("stage", "most_scratch"),
    [
        pytest.param(jaxsparse.static(0.5), 0.05, id="moments_after_weights"),
        pytest.param(jaxsparse.ste(0.5), 1.3, id="residual_after_ranking"),
        pytest.param(jaxsparse.compress("mx8", "*", layout="io"), 1.05, id="residual_unfused"),
    ],
)
def test_buffers_are_updated_in_place(stage, most_scratch, entrance):
    tx = optax.chain(stage, optax.adam(0.1))
    compiled, scratch = compiled_step(tx, entrance, PARAMS)
    entry = compiled.as_text().split("\nENTRY")[1].splitlines()
    assert scratch < most_scratch
    assert not [line for line in entry if " copy(" in line and "[256," in line]


def test_compact_copies_no_indices_on_an_ordinary_step():
    tx = jaxsparse.compact(jaxsparse.rigl(0.5, {"freq": 5}), optax.adam(0.1))
    entry = compiled_step(tx, "apply_updates", PARAMS[:2])[0].as_text().split("\nENTRY")[1]
    assert not [line for line in entry.splitlines() if " copy(" in line and "s32[1," in line]


def test_many_shapes_are_padded_a_few_at_a_time():
    params = [jax.ShapeDtypeStruct((256 + 8 * (i % 5), 256), jnp.float32) for i in range(40)]
    tx = optax.chain(jaxsparse.rigl(0.9, {"freq": 5}), optax.sgd(0.1))
    assert compiled_step(tx, "apply_updates", params)[1] < 1


def test_one_kernel_takes_every_result_out_of_a_loop():
    """With the row as a constant, each parameter would get a kernel of its own."""
    program = jax.jit(jaxsparse.static(0.5).init).lower(PARAMS).compile().as_text()
    assert not [line for line in program.splitlines() if " slice(" in line and ",256," in line]
