"""The functions that are called outside a step: `python -m benchmarks.tools [name ...]`.

Each cell is from a new process: the seconds of the first call, which compiles, and of the second,
and the peak memory that the first adds. Linux only, for that.
"""

import pathlib
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxsparse
from benchmarks.timing import (
    MODELS,
    in_new_process,
    make_params,
    seconds,
    seconds_and_peak,
    show,
    transformer,
)

SIZES = {"10K": MODELS["10K"][0], "28M": MODELS["28M"][0], "28M in 192": transformer(272, 32)}
STATIC = jaxsparse.static(0.9)


class Model(NamedTuple):
    """What the tools are called on."""

    dense: Any
    params: Any
    state: Any
    x: jax.Array
    path: pathlib.Path


def forward(params: Any, x: jax.Array) -> jax.Array:
    """Every matrix in turn."""
    for i in range(len(params)):
        x = jnp.tanh(x @ params[f"dense{i}"]["kernel"])
    return x.sum()


TOOLS: dict[str, Callable[[Model], Any]] = {
    "init": lambda m: STATIC.init(m.dense),
    "apply_masks": lambda m: jaxsparse.apply_masks(m.dense, m.state),
    "rescale": lambda m: jaxsparse.rescale(m.dense, m.state),
    "prune": lambda m: jaxsparse.prune(m.dense, 0.9),
    "quantize": lambda m: jaxsparse.quantize(m.params, "mx8"),
    "masks": lambda m: jaxsparse.masks(m.state),
    "metrics": lambda m: jaxsparse.metrics(m.state, m.params),
    "report": lambda m: str(jaxsparse.report(m.params, m.state)),
    "plot_masks": lambda m: jaxsparse.plot_masks(m.state, "dense?.kernel"),
    "layouts": lambda m: jaxsparse.layouts(forward, m.params, m.x),
    "flops": lambda m: str(jaxsparse.flops(forward, m.params, m.x)),
    "products": lambda m: str(jaxsparse.products(forward, STATIC, m.params, m.state, m.x)),
    "to_sparse": lambda m: jaxsparse.to_sparse(m.params),
    "save": lambda m: jaxsparse.save(m.path.with_stem("other"), m.params, m.state),
    "load": lambda m: jaxsparse.load(m.path, m.params),
}


def measure(tool: str, size: str) -> str:
    """One cell."""
    dense = make_params(SIZES[size])
    params, state = jax.block_until_ready(jaxsparse.apply_masks(dense, STATIC.init(dense)))
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "weights.safetensors")
        jaxsparse.save(path, params)
        model = Model(dense, params, state, jnp.ones((256, SIZES[size][0][0])), path)
        jax.clear_caches()
        first, peak = seconds_and_peak(lambda: TOOLS[tool](model))
        second = seconds(lambda: TOOLS[tool](model))
    return f"{first:.2f} {second:.2f} s {peak / 1e6:3.0f} MB"


def main() -> None:
    """Prints a row for each tool."""
    print(f"JAX {jax.__version__}")
    show("", *SIZES)
    for tool in sys.argv[1:] or TOOLS:
        show(tool, *(in_new_process(measure, tool, size) for size in SIZES))


if __name__ == "__main__":
    main()
