"""What a solver needs to know of the data: sums over the tokens that reach a layer."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsparse._calibration.program import Site
from jaxsparse._calibration.stream import Evaluate, Stream


class Statistics(NamedTuple):
    """With inputs X, and the error E that earlier layers have left in this one's outputs."""

    tokens: Any
    hessian: jax.Array  # X'X as (groups, inputs, inputs), or its diagonal as (groups, inputs, 1)
    drift: Any = None  # X'E, as (groups, inputs, outputs)
    importance: Any = None  # how much each output moves the next layers, as (groups, 1, outputs)


def input_norms(stream: Stream, _: Stream, sites: Sequence[Site]) -> Iterator[Statistics]:
    """For each batch, the diagonal of the Hessian."""
    return map(_norms, stream.values([site.rows for site in sites]))


def hessians(stream: Stream, _: Stream, sites: Sequence[Site]) -> Iterator[Statistics]:
    """For each batch, the Hessian."""
    return map(_hessian, stream.values([site.rows for site in sites]))


def with_errors(stream: Stream, original: Stream, sites: Sequence[Site]) -> Iterator[Statistics]:
    """For each batch, all the statistics. A token counts by how much it moves the next layers."""
    ends = [site.end for site in sites]
    readers = list(dict.fromkeys(reader for site in sites for reader in site.readers))
    wanted = [*(site.rows for site in sites), *ends, *readers]
    arguments = zip(original.values(ends), itertools.count())
    return stream.map(functools.partial(_measure, sites, readers), wanted, arguments)


def _joined(arrays: Sequence[jax.Array]) -> jax.Array:
    """The tokens of all the uses of a layer."""
    return jnp.concatenate(arrays, axis=1).astype(jnp.float32)


@jax.jit
def _norms(uses: list[jax.Array]) -> Statistics:
    rows = _joined(uses)
    return Statistics(rows.shape[1], jnp.sum(rows**2, axis=1)[..., None])


@jax.jit
def _hessian(uses: list[jax.Array]) -> Statistics:
    rows = _joined(uses)
    return Statistics(rows.shape[1], rows.mT @ rows)


def _measure(
    sites: Sequence[Site], readers: list[Any], evaluate: Evaluate, argument: Any
) -> Statistics:
    targets, batch_index = argument
    rows = _joined(evaluate([site.rows for site in sites], {}))
    errors = []
    for site, target in zip(sites, targets):
        (end,), pull_back = _vjp(evaluate, [site], [site.end])
        errors += pull_back([target - end])[0]

    # The gradient of a random projection of the readers has their curvature as its mean square.
    try:
        outputs, pull_back = _vjp(evaluate, sites, readers)
        keys = jax.random.split(jax.random.key(batch_index), len(outputs))
        (slopes,) = pull_back([_signs(key, output) for key, output in zip(keys, outputs)])
        curvature = jnp.nan_to_num(_joined(slopes) ** 2, posinf=0)
    except (ValueError, NotImplementedError):  # a while_loop or a callback has no gradient
        curvature = jnp.zeros_like(_joined(errors))
    by_token = curvature.sum(axis=2, keepdims=True)
    typical = jnp.median(by_token, axis=1, keepdims=True)
    shares = jnp.where(typical > 0, jnp.minimum(by_token / typical, 20) + 0.5, 1)

    weighted = (rows * shares).mT
    importance = curvature.sum(axis=1, keepdims=True)
    return Statistics(rows.shape[1], weighted @ rows, weighted @ _joined(errors), importance)


def _vjp(evaluate: Evaluate, sites: Sequence[Site], wanted: list[Any]) -> Any:
    """The `wanted` values, and their pull-back to the results of the `sites`."""
    positions = [site.position for site in sites]
    zeros = [jnp.zeros(site.result.aval.shape, jnp.float32) for site in sites]
    return jax.vjp(lambda nudges: evaluate(wanted, dict(zip(positions, nudges))), zeros)


def _signs(key: jax.Array, like: jax.Array) -> jax.Array:
    return jax.random.rademacher(key, like.shape, like.dtype)
