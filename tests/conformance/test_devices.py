"""Meshes of eight simulated devices, two real processes, huge trees, and export."""

import functools
import pathlib
import re
import socket
import subprocess
import sys

import chex
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ENTRANCES, assert_same_bits, like, masks, mlp, normal, run, stepper, sweep
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from table import TABLE, each
from test_checkpoints import through_orbax

import jaxsparse

LAYOUTS = {
    "data_parallel": ((8, 1), P(), P()),
    "fsdp": ((8, 1), P(None, "x"), P("x")),
    "two_dimensional": ((2, 4), P("x", "y"), P("y", "x")),
}
AXES = pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
SGD = optax.sgd(0.125, 0.5)  # exact products, so fused multiply-adds change nothing


def model():
    return {name: {"kernel": normal((16, 16), i)} for i, name in enumerate("ab")}


def shardings(layout, axes):
    shape, first, second = LAYOUTS[layout]
    mesh = jax.make_mesh(shape, ("x", "y"), (axes, axes))
    return {
        "a": {"kernel": NamedSharding(mesh, first)},
        "b": {"kernel": NamedSharding(mesh, second)},
    }


@functools.cache
def on_one_device(kind):
    return run(TABLE[kind](SGD), model(), 4)[-1]


@each("rigl")
@AXES
@sweep("layout", LAYOUTS, "two_dimensional")
def test_a_mesh_gives_the_one_device_result(layout, axes, kind):
    where, entrance = shardings(layout, axes), "enforce" if layout == "fsdp" else "apply_updates"
    start = jax.device_put(model(), where)
    history = run(
        TABLE[kind](SGD), start, 4, entrance, lambda p, i: jax.device_put(like(p, i), where)
    )
    expected, expected_state = on_one_device(kind)
    chex.assert_trees_all_equal(masks(history[-1][1]), masks(expected_state))
    chex.assert_trees_all_close(jax.device_get(history[-1][0]), expected, atol=1e-6)
    for params, state in history[0], history[-1]:
        kept = jaxsparse.masks(state)
        for name, own in where.items():
            for leaf in params[name]["kernel"], kept.get(f"{name}.kernel", params[name]["kernel"]):
                assert leaf.sharding.is_equivalent_to(own["kernel"], 2)
    assert str(jaxsparse.report(params, state)) == str(jaxsparse.report(expected, expected_state))
    chex.assert_trees_all_close(
        *jax.device_get([jaxsparse.metrics(s) for s in (state, expected_state)])
    )


@each("rigl", among=["rigl", "set", "gmp", "global", "static", "selective", "movement"])
@AXES
def test_the_unstructured_update_gathers_nothing(axes, kind):
    params, tx = jax.device_put(model(), shardings("fsdp", axes)), TABLE[kind](SGD)
    program = jax.jit(stepper(tx)).lower(params, tx.init(params), params).compile().as_text()
    assert "all-reduce" in program and "all-gather" not in program and "all-to-all" not in program


def test_a_large_weight_is_not_sampled_on_a_mesh_that_tracing_cannot_see():
    scores = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    where = NamedSharding(jax.make_mesh((8,), ("x",), (AxisType.Auto,)), P(None, "x"))
    select = jax.jit(lambda scores: jaxsparse.topk_mask(scores, 1000), in_shardings=where)
    program = select.lower(scores).compile().as_text()
    assert "all-reduce" in program and not re.search("all-gather|all-to-all", program)


@AXES
def test_repeated_blocks_share_a_program_and_keep_their_sharding(axes):
    tx, blocks = TABLE["rigl"](SGD), [like(model(), i) for i in range(3)]
    where = [shardings("fsdp", axes)] * 3
    params = jax.device_put(blocks, where)
    step, carry = jax.jit(stepper(tx)), (params, tx.init(params))
    program = step.lower(*carry, params).compile().as_text()
    assert not re.search("all-gather|all-to-all", program)
    one_block = step.lower(params[:1], tx.init(params[:1]), params[:1]).compile().as_text()
    assert program.count(" while(") == one_block.count(" while(") + 2

    found = jaxsparse.masks(step(*jax.block_until_ready(step(*carry, params)), params)[1])
    expected = masks(run(tx, blocks, 2, grads=lambda p, _: p, start_sparse=False)[-1][1])
    for name, mask in found.items():
        np.testing.assert_array_equal(mask, expected[name])
        assert mask.sharding.is_equivalent_to(where[0][name[2]]["kernel"], 2)


@AXES
def test_one_shot_tools_on_a_mesh(axes, tmp_path):
    where = shardings("two_dimensional", axes)
    with jax.set_mesh(where["a"]["kernel"].mesh):
        sharded = jax.device_put(model(), where)
        pruned = jaxsparse.prune(sharded, 0.5, distribution="global")
        mask = jaxsparse.topk_mask(sharded["a"]["kernel"], 100)
        jaxsparse.selective_grad().init(sharded)
        jaxsparse.save(tmp_path / "model", pruned)
        loaded = jaxsparse.load(tmp_path / "model", like=sharded)
    assert_same_bits(loaded, jaxsparse.prune(model(), 0.5, distribution="global"))
    np.testing.assert_array_equal(mask, jaxsparse.topk_mask(model()["a"]["kernel"], 100))
    assert loaded["b"]["kernel"].sharding == where["b"]["kernel"]


@pytest.mark.slow
@AXES
def test_a_whole_sharded_run_under_scan(axes):
    where, tx = shardings("fsdp", axes), TABLE["all_stages"](SGD)
    grads = jax.tree.map(lambda *g: jnp.stack(g), *(like(model(), i) for i in range(1, 5)))

    @jax.jit
    def train(params):
        place = (
            jax.sharding.reshard if axes == AxisType.Explicit else jax.lax.with_sharding_constraint
        )
        start = jaxsparse.apply_masks(params, tx.init(params))
        return jax.lax.scan(lambda c, g: (stepper(tx)(*c, place(g, where)), None), start, grads)[0]

    with jax.set_mesh(where["a"]["kernel"].mesh):
        params, _ = train(jax.device_put(model(), where))
    assert_same_bits(params, on_one_device("all_stages")[0])


@AXES
def test_tracked_state_is_sharded_like_its_weight(axes):
    params = jax.device_put(model(), shardings("two_dimensional", axes))
    state = TABLE["movement"](SGD).init(params)
    for name, layer in optax.tree.get(state, "tracked").items():
        assert layer["kernel"].sharding.is_equivalent_to(params[name]["kernel"].sharding, 2)


def data_parallel_step(tx, entrance):
    def step(params, state, grads):
        mean = jax.tree.map(lambda g: jax.lax.pmax(g[0], "x"), grads)
        return stepper(tx, entrance)(params, state, mean)

    mesh = jax.make_mesh((8,), ("x",), (AxisType.Auto,))
    mapped = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(P(), P(), P("x")), out_specs=P()))
    return lambda params, state, grads: mapped(
        params, state, jax.tree.map(lambda g: jnp.stack([g] * 8), grads)
    )


@each("rigl")
def test_shard_map(kind):
    tx = TABLE[kind](SGD)
    carry, step = (
        jaxsparse.apply_masks(model(), tx.init(model())),
        data_parallel_step(tx, "apply_updates"),
    )
    for i in range(1, 5):
        carry = jax.block_until_ready(step(*carry, like(model(), i)))
    chex.assert_trees_all_close(jax.device_get(carry[0]), on_one_device(kind)[0], atol=1e-6)
    chex.assert_trees_all_equal(masks(carry[1]), masks(on_one_device(kind)[1]))


def test_a_weight_that_is_split_inside_shard_map_is_ranked_shard_by_shard():
    kernel, mesh = model()["a"]["kernel"], jax.make_mesh((8,), ("x",), (AxisType.Auto,))

    def prune(kernel):
        return jaxsparse.prune({"kernel": kernel}, 0.5)["kernel"]

    split = jax.jit(jax.shard_map(prune, mesh=mesh, in_specs=P("x"), out_specs=P("x")))(kernel)
    sizes = np.abs(np.asarray(kernel)).reshape(8, -1)
    expected = sizes > np.median(sizes, 1, keepdims=True)
    np.testing.assert_array_equal(np.asarray(split).reshape(8, -1) != 0, expected)


def bare_step_and_norm(tx):
    def step(params, state, grads):
        params, state = stepper(tx, "bare")(params, state, grads)
        return params, state, optax.tree.norm(params)  # a collective after the check

    return step


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("kind", ["static", "selective", "compress"])
def test_the_check_fails_on_every_device_together(kind, how):
    tx, params = TABLE[kind](optax.adamw(0.1, weight_decay=0.1)), model()
    if how == "shard_map":
        step = data_parallel_step(tx, "bare")
    else:
        axes = AxisType.Auto if how == "auto" else AxisType.Explicit
        params, step = (
            jax.device_put(params, shardings("fsdp", axes)),
            jax.jit(bare_step_and_norm(tx)),
        )
    carry = jax.block_until_ready(step(params, tx.init(params), params))
    with pytest.raises(Exception, match=r"jaxsparse\.enforce"):
        jax.block_until_ready(step(*carry[:2], params))


def test_the_check_raises_when_the_mesh_is_hidden():
    tx = TABLE["static"](optax.chain(optax.zero_nans(), SGD))
    where = shardings("fsdp", AxisType.Auto)
    step = jax.jit(bare_step_and_norm(tx), in_shardings=(where, None, where))
    carry = jax.device_get(step(*jax.device_get((model(), tx.init(model()), model()))))
    with pytest.raises(Exception, match=r"jaxsparse\.enforce"):
        jax.block_until_ready(step(*carry[:2], jax.device_get(model())))


@each("set")
def test_resuming_on_another_mesh(kind, tmp_path):
    tx = TABLE[kind](SGD)
    first, second = (shardings(x, AxisType.Auto) for x in ("fsdp", "two_dimensional"))
    saved = run(tx, jax.device_put(model(), first), 1)[-1]
    params = jax.device_put(model(), second)
    carry, step = through_orbax(saved, (params, tx.init(params)), tmp_path), jax.jit(stepper(tx))
    for i in range(2, 5):
        carry = jax.block_until_ready(step(*carry, like(params, i)))
    assert_same_bits(carry[0], on_one_device(kind)[0])


@each()
def test_two_processes(kind):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    script = pathlib.Path(__file__).with_name("two_processes.py")
    workers = [
        subprocess.Popen(
            [sys.executable, script, kind, str(port), str(rank)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        for worker in workers:
            output = worker.communicate(timeout=240)[0]
            assert "equal, and loud" in output, output
    finally:
        for worker in workers:
            worker.kill()


def seventy_billion():
    def stack(*shape):
        return {
            "kernel": jax.ShapeDtypeStruct((80, *shape), jnp.bfloat16),
            "bias": jax.ShapeDtypeStruct((80, shape[1]), jnp.bfloat16),
        }

    narrow = {name: stack(8192, 8192) for name in "qo"}
    return narrow | {
        "up": stack(8192, 28672),
        "gate": stack(8192, 28672),
        "down": stack(28672, 8192),
    }


@each("rigl", "global", "blocks_erk", among=[k for k in TABLE if k not in ("compact", "given")])
def test_seventy_billion_parameters_lower(kind):
    params, tx = seventy_billion(), TABLE[kind](optax.adam(0.1))
    state = jax.eval_shape(tx.init, params)
    step = jax.jit(stepper(tx, "enforce")).lower(params, state, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(step.out_info[1], state)
    # Only a count over the whole model passes 2**31, and only there may it cost 64 bits.
    has_wide_counts = re.search(r"stablehlo\.(add|subtract).*i64>", step.as_text()) is not None
    assert has_wide_counts == (kind in ("global", "blocks_erk", "fan_in_erk"))


@each("rigl", "all_stages", "compact")
def test_enforce_exports_for_tpu_and_gpu_with_no_sort_or_scatter(kind):
    tx = TABLE[kind](optax.adam(0.1))
    state = jax.eval_shape(tx.init, mlp())
    exported = jax.export.export(jax.jit(stepper(tx, "enforce")), platforms=["tpu", "cuda"])
    program = exported(mlp(), state, mlp()).mlir_module()
    assert "stablehlo.sort" not in program and "callback" not in program
    assert ("stablehlo.scatter" in program) == (kind == "compact")


@each("rigl", "selective", among=["rigl", "static", "selective"])
@pytest.mark.parametrize("entrance", ENTRANCES)
def test_a_step_needs_no_more_scratch_than_the_parameters(entrance, kind):
    shapes = ([(256, 256)] * 4 + [(256, 1024), (1024, 256)]) * 4
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    tx = TABLE[kind](optax.adam(0.1))
    step = jax.jit(stepper(tx, entrance), donate_argnums=(0, 1))
    compiled = step.lower(params, jax.eval_shape(tx.init, params), params).compile()
    scratch = compiled.memory_analysis().temp_size_in_bytes / sum(4 * p.size for p in params)
    # The check of `selective_grad` hashes the weights into one buffer of their size.
    assert scratch < (1.001 if kind == "selective" else 1)
    entry = compiled.as_text().split("\nENTRY")[1].splitlines()
    assert not [line for line in entry if " copy(" in line and "[256," in line]
