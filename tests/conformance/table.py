"""The transformations that every conformance case runs through, and what must hold for each."""

import jax
import numpy as np
import optax
from helpers import masks, mx_reference, sweep

import jaxsparse
from jaxsparse import compress, rigl, selective_grad

U = {"freq": 2}
CUBIC = {"type": "cubic", "final": 0.5, "end": 4}


def trains(weight):
    return weight > 0


def ahead(*stages):
    return lambda optimizer: optax.chain(*stages, optimizer)


def given(optimizer):
    """Scores from elsewhere and a written layout, both made to fit whatever the parameters are."""

    def make(params):
        scores = jax.tree.map(
            lambda w: np.cos(np.arange(np.size(w)) ** 2.0).reshape(np.shape(w)), params
        )
        options = {"score": scores} if jax.tree.leaves(params) else {}
        layout = (
            {"a.kernel": "oi"} if isinstance(params, dict) and "a" in params and options else None
        )
        return optax.chain(jaxsparse.gmp(CUBIC, U, layout=layout, **options), optimizer)

    return optax.GradientTransformationExtraArgs(
        lambda params: make(params).init(params),
        lambda grads, state, params, **extra: make(params).update(grads, state, params, **extra),
    )


# Each entry wraps an optimizer. All take the default filter.
TABLE = {
    "rigl": ahead(rigl(0.5, U)),
    "all_stages": ahead(
        jaxsparse.set(0.5, U), selective_grad(init_method=trains), compress("mx8", None)
    ),
    "static": ahead(jaxsparse.static(0.5)),
    "gmp": ahead(jaxsparse.gmp([0.25, 0.5, 0.75], U, score="saliency")),
    "set": ahead(jaxsparse.set(0.5, U, [0.5, 0.25])),
    "ste": ahead(jaxsparse.ste(pattern="2:4", decay=0.1)),
    "dynamic": ahead(jaxsparse.dynamic(lambda layer: layer.grads, 0.5, U)),
    "n_of_m": ahead(rigl(None, U, pattern="2:4")),
    "blocks_erk": ahead(rigl(0.5, U, pattern="2x2", distribution="erk")),
    "channel": ahead(jaxsparse.gmp(CUBIC, U, pattern="channel")),
    "balanced": ahead(rigl(0.5, U, balance_out_groups=2)),
    "global": ahead(jaxsparse.gmp(CUBIC, U, distribution="global")),
    "fan_in_erk": ahead(rigl(0.5, U, pattern="fan_in", distribution="erk")),
    "movement": ahead(jaxsparse.gmp(CUBIC, U, score="movement")),
    "given": given,
    "selective": ahead(selective_grad(init_method=trains)),
    "compress": ahead(compress("mx8", None)),
    "compact": lambda optimizer: jaxsparse.compact(rigl(0.5, U), optimizer),
}
COMPRESSED = ("all_stages", "compress")
NEED_SIDES = (*COMPRESSED, "ste", "n_of_m", "channel", "balanced", "fan_in_erk")


def each(*quick, among=TABLE):
    """Runs a test on the table. The `quick` entries are in the default suite."""
    return sweep("kind", among, *quick)


def assert_held(kind, start, params, state):
    """The promise of `kind`, for flat dicts of weights. `a.kernel` must be among them."""
    found = masks(state)
    assert ("a.kernel" in found) == (kind not in ("selective", "compress"))
    for name, mask in found.items():
        assert not np.asarray(params[name])[~mask].any()
    weight, first = np.asarray(params["a.kernel"]), np.asarray(start["a.kernel"])
    if kind == "selective":
        np.testing.assert_array_equal(weight[first <= 0], first[first <= 0])
    if kind in COMPRESSED:
        np.testing.assert_array_equal(weight.astype(np.float32), mx_reference(weight, "mx8"))
    assert all(np.isfinite(np.asarray(leaf, float)).all() for leaf in jax.tree.leaves(params))
