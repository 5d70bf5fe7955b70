"""What the transformations keep in `opt_state`. Checkpoints store these fields by name.

A field that mirrors the parameters holds `optax.MaskedNode` where it has nothing to say.
`settled` tells whether the second half of the step has run; `enforce` sets it to None while
it calls `update`, which leaves the right-or-loud check out of the program. Until then,
`checksum` covers the weights that only the second half may change.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import optax

from jaxsparse._core.layouts import layout_of
from jaxsparse._core.trees import Arrays, PyTree, arrays, name_of
from jaxsparse._numerics.mx import Codec

Settings = dict[str, optax.MaskedNode]


class SparsityState(NamedTuple):
    """The state of `sparsify` and of every sparsity algorithm."""

    settings: Settings
    settled: jax.Array | None
    checksum: jax.Array
    step: jax.Array
    updated: jax.Array  # whether this step recomputed a mask
    seeds: jax.Array  # for each rule
    rounds: jax.Array  # for each rule: mask updates since `init`
    targets: jax.Array  # for each rule: the level of its last mask update
    owners: jax.Array  # for each masked parameter, in order of name: its rule
    codes: PyTree  # see `_codes`
    residual: PyTree  # the pruned weights under `ste`


class SelectiveGradState(NamedTuple):
    """The state of `selective_grad`."""

    settled: jax.Array | None
    checksum: jax.Array
    trainable: PyTree


class CompressionState(NamedTuple):
    """The state of `compress`."""

    settings: Settings
    settled: jax.Array | None
    checksum: jax.Array
    residual: PyTree


class CompactState(NamedTuple):
    """The state of `compact`. Its codes and moments have one entry for each kept weight."""

    shapes: Settings
    sparsity: SparsityState
    indices: PyTree
    inner_state: optax.OptState


State = SparsityState | SelectiveGradState | CompressionState | CompactState


def write_settings(values: Mapping[str, Any]) -> Settings:
    """Plain data as a dict key: static under `jit`, and kept by every checkpoint library."""
    return {json.dumps(values, sort_keys=True): optax.MaskedNode()}


def read_settings(settings: Settings) -> dict[str, Any]:
    """The inverse of `write_settings`."""
    return json.loads(next(iter(settings)))


def without_defaults(**values: Any) -> dict[str, Any]:
    """Leaves out what is unset, so that a new option does not change old checkpoints' keys."""
    unset = (None, False, "unstructured", "uniform")
    return {
        k: v for k, v in values.items() if not any(v == u and type(v) is type(u) for u in unset)
    }


def mirror(params: PyTree, values: Arrays) -> PyTree:
    """The structure of `params`, holding `values`."""
    return jax.tree.map_with_path(
        lambda path, _: values.get(name_of(path), optax.MaskedNode()), params
    )


def mismatch(detail: str) -> ValueError:
    """The error for a state that was made for other parameters or options."""
    return ValueError(
        f"opt_state does not fit this config and these parameters: {detail}. Use the config and "
        "the model that made it, or start afresh with tx.init(params)."
    )


def check_settings(stored: Settings, expected: Settings) -> None:
    """Refuses a state that was made with other options."""
    if stored != expected:
        raise mismatch(f"it is for {', '.join(stored)}, not {', '.join(expected)}")


def check_fit(values: Mapping[str, Any], weights: Arrays) -> None:
    """Refuses state that has no parameter of its name and shape."""
    for name, value in values.items():
        shape = weights[name].shape if name in weights else "none"
        if shape != value.shape:
            raise mismatch(f"it has shape {value.shape} for {name!r}, and params have {shape}")


def codecs_of(state: CompressionState, weights: Arrays) -> dict[str, Codec]:
    """How each compressed parameter is cut into blocks."""
    options, residuals = read_settings(state.settings), arrays(state.residual)
    check_fit(residuals, weights)
    codecs = {}
    for name in residuals:
        layout = layout_of(name, weights, options.get("axis"), options.get("stacked_axes"))
        codecs[name] = Codec(options["format"], options["block_size"], layout.view, layout.inputs)
    return codecs
