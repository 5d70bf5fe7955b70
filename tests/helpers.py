"""Training loops and seeded data that the tests share."""

import dataclasses

import gfloat
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gfloat import formats

import jaxsparse

ENTRANCES = ["apply_updates", "enforce"]


def sweep(name, values, *quick):
    """Runs a test on all `values`. Only the `quick` ones are in the default suite."""
    cases = [pytest.param(v, marks=[pytest.mark.slow] * (v not in quick)) for v in values]
    return pytest.mark.parametrize(name, cases)


def normal(shape, seed=0, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), dtype)


def like(tree, seed):
    """Seeded noise in the shapes and dtypes of `tree`."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten([normal(x.shape, [seed, i], x.dtype) for i, x in enumerate(leaves)])


def mlp(dtype=jnp.float32):
    shapes = {"a": (16, 8), "b": (8, 12)}
    layers = {
        n: {"kernel": jnp.zeros(s, dtype), "bias": jnp.zeros(s[1], dtype)}
        for n, s in shapes.items()
    }
    return like(layers, 1000)


def flat(tree):
    """A nested dict's leaves as NumPy arrays, by dotted name."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
        if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    }


def stepper(tx, entrance="apply_updates", **extra):
    """`(params, state, grads) -> (params, state)`, not yet jitted."""

    def step(params, state, grads):
        updates, state = (jaxsparse.enforce(tx) if entrance == "enforce" else tx).update(
            grads, state, params, **extra
        )
        if entrance == "apply_updates":
            return jaxsparse.apply_updates(params, updates, state)
        return optax.apply_updates(params, updates), state

    return step


def run(tx, params, steps, entrance="apply_updates", grads=like, start_sparse=True, **extra):
    """`(params, state)` before the first step and after each step."""
    step, state = jax.jit(stepper(tx, entrance, **extra)), tx.init(params)
    history = [jaxsparse.apply_masks(params, state) if start_sparse else (params, state)]
    for i in range(1, steps + 1):
        history.append(jax.block_until_ready(step(*history[-1], grads(params, i))))
    return history


def masks(state):
    return {name: np.asarray(mask) for name, mask in jaxsparse.masks(state).items()}


def first_mask(tx, weight, name="kernel"):
    return masks(tx.init({name: weight}))[name]


def highest(scores, k):
    """The reference top-k, by sorting. `scores` must have no ties at the cut."""
    mask = np.zeros(scores.size, bool)
    mask[np.argsort(-np.asarray(scores, float).ravel(), kind="stable")[:k]] = True
    return mask.reshape(scores.shape)


def assert_same_bits(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second)):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_array_equal(a.ravel().view(np.uint8), b.ravel().view(np.uint8))


def mx_reference(values, format="mxfp4", axis=0, block=32):
    """`values` on an MX grid, by gfloat."""
    element = MX_ELEMENTS[format]
    rows = np.moveaxis(np.asarray(values).astype(np.float64), axis, -1)
    result = np.empty_like(rows)
    for index in np.ndindex(rows.shape[:-1]):
        for start in range(0, rows.shape[-1], block):
            part = (*index, slice(start, start + block))
            scale = gfloat.compute_scale_amax(element.emax, rows[part])
            rounded = gfloat.round_ndarray(element, rows[part] / scale, sat=True)
            result[part] = np.clip(rounded, -element.max, element.max) * scale
    return np.moveaxis(result, -1, axis).astype(np.float32)


def _all_finite(exponent, mantissa):
    return dataclasses.replace(
        formats.format_info_ocp_e2m3,
        name=f"e{exponent}m{mantissa}",
        k=1 + exponent + mantissa,
        precision=mantissa + 1,
        bias=2 ** (exponent - 1) - 1,
    )


MX_ELEMENTS = {
    **dict.fromkeys(["mx8", "mx8-e4m3", "mxfp8", "mxfp8-e4m3"], formats.format_info_ocp_e4m3),
    **dict.fromkeys(["mx10", "mx10-e2m7"], _all_finite(2, 7)),
    "mx8-e3m4": _all_finite(3, 4),
    "mx9": _all_finite(2, 6),
    "mxfp8-e5m2": formats.format_info_ocp_e5m2,
    "mxfp6-e2m3": formats.format_info_ocp_e2m3,
    "mxfp6-e3m2": formats.format_info_ocp_e3m2,
    "mxfp4": formats.format_info_ocp_e2m1,
    "mxint8": formats.format_info_ocp_int8,
}
