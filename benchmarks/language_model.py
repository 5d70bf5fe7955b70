"""Trains language models over bytes for the same wall-clock time, and compares validation losses.

Run `python -m benchmarks.language_model TRAIN.txt VALID.txt [--help]`.
"""

import argparse
import math
import pathlib
import time

import jax
import numpy as np
import optax

import jaxsparse
from benchmarks.transformer import LENGTH, Transformer, trainer

BATCH, VALIDATION_BATCHES, WARM_UP = 8, 32, 0.1
MODELS = [(512, 0, 3e-3), (512, 0.9, 1e-2), (768, 0.95, 1e-2), (256, 0, 3e-3)]


def batch(text: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Random stretches of the text."""
    starts = rng.integers(len(text) - LENGTH, size=(BATCH, 1))
    return text[starts + np.arange(LENGTH + 1)].astype(np.int32)


def run(width: int, level: float, rate: float, budget: float, texts: list[np.ndarray]) -> str:
    """Trains for `budget` seconds after the first step, which compiles.

    The learning rate follows the clock: up for the share `WARM_UP` of the time, then down to zero.
    """
    model, rng = Transformer(width), np.random.default_rng(0)
    sparsity = jaxsparse.rigl(level, {"freq": 100}, drop_fraction=0.1) if level else None
    step, (params, state) = trainer(model, sparsity, optax.adam(rate, b2=0.95))
    if level:
        params = jaxsparse.rescale(params, state)
    params, state = jax.block_until_ready(step(params, state, batch(texts[0], rng), 0.0))
    start, steps = time.perf_counter(), 0
    while (done := (time.perf_counter() - start) / budget) < 1:
        scale = min(done / WARM_UP, (1 - done) / (1 - WARM_UP))
        params, state = jax.block_until_ready(step(params, state, batch(texts[0], rng), scale))
        steps += 1
    loss, rng = jax.jit(model.loss), np.random.default_rng(1)
    nats = np.mean([loss(params, batch(texts[1], rng)) for _ in range(VALIDATION_BATCHES)])
    return (
        f"width {width}, {level:.0%} sparse, rate {rate:g}: {steps} steps, "
        f"validation loss {nats:.3f} ({nats / math.log(2):.2f} bits a byte)"
    )


def main() -> None:
    """Trains each model in turn."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs=2, type=pathlib.Path, help="to train on, and to validate on")
    parser.add_argument("--seconds", type=float, default=90)
    parser.add_argument(
        "--model", nargs=3, type=float, action="append", metavar=("WIDTH", "SPARSITY", "RATE")
    )
    options = parser.parse_args()
    texts = [np.frombuffer(path.read_bytes(), np.uint8) for path in options.texts]
    print(f"JAX {jax.__version__}, {options.seconds:g} s each")
    for width, level, rate in options.model or MODELS:
        print(run(int(width), level, rate, options.seconds, texts), flush=True)


if __name__ == "__main__":
    main()
