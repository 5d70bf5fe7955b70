"""`compact` on sharded weights, against the plain chain on one device."""

import contextlib
import functools
import pickle
import re

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from helpers import ENTRANCES, like, masks, normal, run, stepper, sweep
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from test_checkpoints import DATA, through_flax, through_orbax

import jaxsparse
from jaxsparse import compact, rigl, static

# The mesh's shape, and the weight's spec.
PLACES = {
    "rows": ((8, 1), P("x")),
    "columns": ((8, 1), P(None, "x")),
    "both": ((2, 4), P("y", "x")),
    "partly": ((2, 4), P(None, "y")),
    "joined": ((2, 4), P(None, ("y", "x"))),
    "thirds": ((3, 2), P("x")),
    "replicated": ((8, 1), P()),
}
SPLIT = [place for place in PLACES if place != "replicated"]
CORNERS = {"first": np.s_[:12, :10], "last": np.s_[-12:, -10:], "empty": np.s_[:0]}
AXES = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}
START = {"kernel": normal((24, 40))}
RIGL = rigl(0.9, {"freq": 2}, 0.6)
# The norm of the momentum would show anything that is left in a spare slot.
OPTIMIZER = optax.chain(optax.trace(0.5), optax.clip_by_global_norm(1.0), optax.adamw(0.1))
TX = compact(RIGL, OPTIMIZER)


def sharding(place, axes="auto"):
    shape, spec = PLACES[place]
    devices = jax.devices()[: np.prod(shape)]
    return NamedSharding(jax.make_mesh(shape, ("x", "y"), (AXES[axes],) * 2, devices=devices), spec)


def put(tree, place, axes="auto"):
    return tree if place is None else jax.device_put(tree, sharding(place, axes))


def cornered(_, step):
    """Gradients that draw RigL's weights into the last rows and columns."""
    rows, columns = np.indices((24, 40))
    steep = 1 + 100 * (rows >= 21) + 100 * (columns >= 35)
    return {"kernel": np.asarray(like(START, step)["kernel"]) * steep.astype(np.float32)}


@functools.cache
def plain_run():
    return run(optax.chain(RIGL, OPTIMIZER), START, 9, grads=cornered)


def assert_equal_runs(actual, expected, atol=1e-5):
    chex.assert_trees_all_close(jax.device_get(actual[0]), expected[0], atol=atol)
    chex.assert_trees_all_equal(masks(actual[1]), masks(expected[1]))


def ordinary_step(program):
    """The text of a compiled program, less what runs only where a `cond`'s flag is set."""
    parts = dict(re.findall(r"^(?:ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", program, re.S | re.M))
    calls = r"(?:body=|condition=|calls=|to_apply=|false_computation=|branch_computations=\{)"

    def text(name):
        return parts[name] + "".join(map(text, re.findall(calls + r"%([\w.-]+)", parts[name])))

    return text(re.search(r"^ENTRY %(\S+)", program, re.M)[1])


def assert_gathers_nothing(compiled):
    program = ordinary_step(compiled.as_text())
    assert "collective-permute" in program and not re.search("all-gather|all-to-all", program)
    sums = re.findall(r"= (.*) all-reduce\(", program)
    assert not [shapes for shapes in sums if re.search(r"\[\d", shapes)]


QUICK = [("columns", "auto", "apply_updates"), ("both", "explicit", "enforce")]


@pytest.mark.parametrize(
    ("place", "axes", "entrance"),
    [
        pytest.param(*case, marks=[pytest.mark.slow] * (case not in QUICK))
        for case in [(p, a, e) for p in SPLIT for a in AXES for e in ENTRANCES]
    ],
)
def test_state_stays_sharded_as_rigl_drifts_into_one_shard(place, axes, entrance):
    where, expected = sharding(place, axes), plain_run()
    with jax.set_mesh(where.mesh):
        params = jax.device_put(START, where)
        carry = jaxsparse.apply_masks(params, TX.init(params))
        first = jax.tree.map(lambda leaf: leaf.sharding, carry)
        step = jax.jit(stepper(TX, entrance), donate_argnums=(0, 1)).lower(*carry, params).compile()
        for i in range(1, 10):
            old, carry = carry, step(*carry, jax.device_put(cornered(None, i), where))
            assert_equal_runs(carry, expected[i])
            assert jax.tree.map(lambda leaf: leaf.sharding, carry) == first
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(old) if leaf.ndim == 2)
    assert_gathers_nothing(step)
    shards = START["kernel"].size // np.prod(where.shard_shape((24, 40)))
    packed = [leaf for leaf in jax.tree.leaves(carry[1]) if leaf.ndim == 2]
    assert [leaf.size // leaf.addressable_data(0).size for leaf in packed] == [shards] * 5
    mask = masks(carry[1])["kernel"]
    assert min(mask[21:].sum(), mask[:, 35:].sum()) > 0.3 * mask.sum()


@sweep("place", SPLIT, "rows")
@sweep("corner", CORNERS, "last")
def test_a_mask_that_lies_in_one_shard(corner, place):
    mask = np.zeros((96, 80), bool)
    mask[CORNERS[corner]] = True
    sparsifier, start = static(init_method={"kernel": mask}), {"kernel": normal(mask.shape)}
    expected = run(optax.chain(sparsifier, OPTIMIZER), start, 2, start_sparse=False)
    actual = run(compact(sparsifier, OPTIMIZER), put(start, place), 2, start_sparse=False)
    assert_equal_runs(actual[-1], expected[-1])


def test_an_even_mask_lies_on_the_devices_of_its_weights():
    """Any order of slots gives the right weights, but another would take more rounds."""
    params = put({"kernel": normal((64, 80))}, "columns")
    indices = compact(static(pattern="2:4"), OPTIMIZER).init(params).indices["kernel"]
    for own, weight in zip(indices.addressable_shards, params["kernel"].addressable_shards):
        assert np.isin(own.data, np.arange(64 * 80).reshape(64, 80)[weight.index]).all()


def test_a_surplus_lies_on_the_next_device():
    mask = np.arange(80) < np.array([33, 31, 30, 34, 32, 29, 32, 35])[:, None]
    tx = compact(static(init_method={"kernel": mask}), OPTIMIZER)
    indices = np.asarray(tx.init(put({"kernel": normal((8, 80))}, "rows")).indices["kernel"])
    distances = (np.arange(8)[:, None] - indices.reshape(8, -1) // 80) % 8
    assert distances.max() == 1


@pytest.mark.slow
@pytest.mark.parametrize("axes", AXES)
def test_a_model_of_mixed_ranks_dtypes_and_shardings(axes):
    mesh = sharding("both", axes).mesh
    layers = {
        "stack": (normal((2, 8, 16)), P("x", None, "y")),
        "narrow": (normal((16, 8), 1, jnp.bfloat16), P("y")),
        "vector": (normal((16,), 2), P("y")),
        "whole": (normal((8, 8), 3), P()),
    }
    start = {name: weight for name, (weight, _) in layers.items()}
    where = {name: NamedSharding(mesh, spec) for name, (_, spec) in layers.items()}
    sparsifier = rigl(0.5, {"freq": 2}, param_filter="*", layout={"stack": "sio"})

    def grads(_, step):
        return jax.tree.map(lambda g: np.asarray(g, np.float32), like(start, step))

    sgd = optax.sgd(0.125, 0.5, accumulator_dtype=jnp.float32)
    expected = run(optax.chain(sparsifier, sgd), start, 3, grads=grads)
    actual = run(compact(sparsifier, sgd), jax.device_put(start, where), 3, grads=grads)
    assert_equal_runs(actual[-1], expected[-1])


def through_pickle(saved, *_):
    return jax.device_get(pickle.loads(pickle.dumps(saved)))


def through_orbax_as_numpy(saved, target, folder):
    """The recipe in docs/compact.md."""
    any_shape = jax.tree.map(lambda leaf: np.zeros((), leaf.dtype), target[1])
    return through_orbax(saved, (target[0], any_shape), folder)


def assert_resumes(library, first, second, folder, axes="auto"):
    saved = run(TX, put(START, first), 3, grads=cornered)[-1]
    params, step = put(START, second, axes), jax.jit(stepper(TX))
    with jax.set_mesh(sharding(second, axes).mesh) if second else contextlib.nullcontext():
        target = params, TX.init(params)
    weights, state = library(saved, target, folder)
    carry = put(weights, second, axes), state
    for i in range(4, 8):
        carry = step(*carry, put(cornered(None, i), second, axes))
        assert_equal_runs(carry, plain_run()[i])
    return step.lower(*carry, params)


@pytest.mark.slow
@pytest.mark.parametrize("axes", AXES)
def test_orbax_restores_onto_another_mesh_and_stays_sharded(axes, tmp_path):
    assert_gathers_nothing(assert_resumes(through_orbax, "rows", "both", tmp_path, axes).compile())


@pytest.mark.slow
@pytest.mark.parametrize("library", [through_flax, through_pickle, through_orbax_as_numpy])
@pytest.mark.parametrize(
    ("first", "second", "axes"),
    [
        ("columns", None, "auto"),
        (None, "columns", "auto"),
        ("replicated", "both", "explicit"),
        ("both", "replicated", "explicit"),
        ("both", "rows", "explicit"),
        ("rows", "thirds", "auto"),
    ],
)
def test_a_state_of_either_shape_resumes_anywhere(library, first, second, axes, tmp_path):
    assert_resumes(library, first, second, tmp_path, axes)


@sweep("library", ["flax", "pickle"], "pickle")
def test_a_stored_state_of_format_2_still_resumes(library):
    def read(_, target, __):
        if library == "pickle":
            return pickle.loads((DATA / "sharded_v2.pickle").read_bytes())
        return flax.serialization.from_bytes(target, (DATA / "sharded_v2.msgpack").read_bytes())

    assert_resumes(read, None, None, None)


def test_a_pickle_and_tree_map_params_keep_the_structure():
    state = TX.init(put(START, "columns"))
    mapped = optax.tree_map_params(TX, lambda leaf: leaf, state)
    chex.assert_trees_all_equal_structs(state, pickle.loads(pickle.dumps(state)), mapped)


@pytest.mark.slow
def test_another_level_is_refused():
    params = put(START, "rows")
    with pytest.raises(ValueError, match="does not fit this config"):
        compact(rigl(0.5, {"freq": 2}), OPTIMIZER).update(params, TX.init(params), params)


@pytest.mark.slow
@pytest.mark.parametrize("axes", AXES)
def test_init_under_jit_sees_explicit_axes_alone(axes):
    params = put(START, "columns", axes)
    state = jax.jit(TX.init)(params)
    assert state.indices["kernel"].sharding.is_fully_replicated == (axes == "auto")
    carry = jax.jit(stepper(TX))(*jaxsparse.apply_masks(params, state), cornered(None, 1))
    assert_equal_runs(carry, plain_run()[1])


@pytest.mark.slow
def test_given_shardings_make_init_the_same_under_jit_and_eval_shape():
    tx, params = (
        compact(RIGL, OPTIMIZER, shardings={"kernel": sharding("both")}),
        put(START, "both"),
    )
    state, abstract = jax.jit(tx.init)(params), jax.eval_shape(tx.init, START)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, abstract, TX.init(params))
    assert not state.indices["kernel"].sharding.is_fully_replicated
    carry = jaxsparse.apply_masks(params, state)
    assert_gathers_nothing(jax.jit(stepper(tx)).lower(*carry, params).compile())
    assert_equal_runs(jax.jit(stepper(tx))(*carry, cornered(None, 1)), plain_run()[1])
    with pytest.raises(ValueError, match="shardings: has P"):
        compact(RIGL, OPTIMIZER, shardings={"kernel": P("x")}).init(params)


@pytest.mark.slow
def test_replicated_shardings_let_a_derivative_through_a_step():
    sgd, params = optax.sgd(0.1), put(START, "rows")

    def slopes(tx, params):
        state = tx.init(params)
        after_step = jax.grad(lambda p: jnp.sum(stepper(tx)(p, state, p)[0]["kernel"] ** 2))
        return jax.device_get(jax.jit(after_step)(params))

    replicated = compact(RIGL, sgd, shardings={"kernel": sharding("replicated")})
    expected = slopes(optax.chain(RIGL, sgd), START)
    chex.assert_trees_all_close(slopes(replicated, params), expected, atol=1e-6)


@pytest.mark.slow
def test_a_state_that_orbax_has_cut_to_fit_stops_the_run(tmp_path):
    saved, target = run(TX, put(START, "rows"), 3)[-1], (START, TX.init(START))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", saved)
        checkpointer.wait_until_finished()
        carry = checkpointer.restore(tmp_path / "run", target, strict=False)
    step = jax.jit(stepper(TX))
    with pytest.raises(Exception, match="were cut and padded"):
        for _ in range(8):
            carry = jax.block_until_ready(step(*carry, START))


@pytest.mark.slow
def test_a_replicated_state_sums_no_mask_across_shards():
    """XLA would give each entry a window over the whole mask, which takes quadratic time."""
    program = jax.jit(TX.init).lower(put(START, "rows")).compile().as_text()
    assert "reduce-window" in program and f"window={{size={START['kernel'].size}" not in program


@pytest.mark.slow
@pytest.mark.parametrize("axes", AXES)
def test_value_and_grad_gathers_no_mask(axes):
    params = put(START, "columns", axes)
    carry = jaxsparse.apply_masks(params, TX.init(params))
    gradient = jax.jit(jaxsparse.value_and_grad(lambda p: jnp.sum(jnp.exp(p["kernel"])), RIGL))
    assert_gathers_nothing(gradient.lower(*carry).compile())
    np.testing.assert_array_equal(
        gradient(*carry)[1]["kernel"] != 0, masks(plain_run()[0][1])["kernel"]
    )


@pytest.mark.slow
def test_nnx_keeps_the_state_sharded():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(24, 40, use_bias=False, rngs=nnx.Rngs(0))
    model.kernel.value = put(plain_run()[0][0], "columns")["kernel"]
    optimizer = nnx.Optimizer(model, jaxsparse.enforce(TX), wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer, grads: optimizer.update(model, grads))
    structure = jax.tree.structure(nnx.state(model))
    for i in range(1, 4):
        step(model, optimizer, structure.unflatten([put(cornered(None, i), "columns")["kernel"]]))
    assert_equal_runs(({"kernel": model.kernel.value}, optimizer.opt_state), plain_run()[3])
    grads = nnx.state(model)
    assert_gathers_nothing(step.lower(model, optimizer, grads).compile())
