"""The speed-up of one square layer over XLA's dense product.

Run `python -m benchmarks.products [--help]`.
"""

import argparse
import pathlib
import statistics
import subprocess
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsparse
from benchmarks.timing import ratio, seconds


def _normal(seed: int, shape: tuple[int, int], dtype: str) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32), dtype)


def _loss(params: Any, dy: jax.Array) -> jax.Array:
    return jnp.vdot(params["x"] @ params["kernel"], dy)


def training(options: Any, level: float) -> None:
    """The product and both gradients, from a dense weight and a mask to a dense gradient."""
    size, (tokens,) = options.size or 2048, options.tokens or [512]
    x, dy = (_normal(seed, (tokens, size), options.dtype) for seed in (0, 1))
    params = {"x": x, "kernel": _normal(2, (size, size), options.dtype)}
    sparsity = jaxsparse.static(level, param_filter="kernel", pattern=options.pattern)
    params, state = jaxsparse.apply_masks(params, sparsity.init(params))
    dense = jax.jit(jax.value_and_grad(_loss))
    sparse = jax.jit(jaxsparse.value_and_grad(_loss, sparsity, backend=options.backend))
    gain = 1 / ratio(lambda: sparse(params, state, dy), lambda: dense(params, dy))
    own = statistics.median(seconds(lambda: sparse(params, state, dy)) for _ in range(11))
    line = f"{level:4.0%}: {gain:.2f}x dense, in {1e3 * own:.2f} ms"
    if options.sparseprop:
        script = pathlib.Path(__file__).with_name("sparseprop_peer.py")
        peer = subprocess.check_output(
            [options.sparseprop, script, *map(str, (size, tokens, level))]
        )
        line += f", {float(peer) / own:.1f}x SparseProp"
    print(line, flush=True)


def inference(options: Any, level: float) -> None:
    """`run_sparse` at each batch size."""

    def layer(params: Any, x: jax.Array) -> jax.Array:
        return x @ params["kernel"]

    size = options.size or 4096
    params = jaxsparse.prune({"kernel": _normal(2, (size, size), options.dtype)}, level)
    converted = jaxsparse.to_sparse(params, min_sparsity=0)
    stored = sum(leaf.nbytes for leaf in jax.tree.leaves(converted))
    dense, sparse = jax.jit(layer), jax.jit(jaxsparse.run_sparse(layer))

    def gain(x: jax.Array) -> float:
        return 1 / ratio(lambda: sparse(converted, x), lambda: dense(params, x), budget=1)

    batches = options.tokens or [1, 2, 4, 16, 64, 256, 1024]
    gains = [f"{n}: {gain(_normal(0, (n, size), options.dtype)):.1f}x" for n in batches]
    each = stored / np.count_nonzero(params["kernel"])
    print(f"{level:4.0%}, {each:.2f} bytes a kept weight. Batch {', '.join(gains)}", flush=True)


def main() -> None:
    """Measures each level."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["training", "inference"])
    parser.add_argument("levels", nargs="*", type=float, default=[0.8, 0.9, 0.98])
    parser.add_argument("--size", type=int, help="default: 2048 in training, 4096 in inference")
    parser.add_argument("--tokens", type=int, action="append", help="repeat it for inference")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--pattern", default="unstructured")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--sparseprop", metavar="PYTHON", help="a Python that has SparseProp")
    options = parser.parse_args()
    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}, {vars(options)}")
    for level in options.levels:
        (training if options.kind == "training" else inference)(options, level)


if __name__ == "__main__":
    main()
