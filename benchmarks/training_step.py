"""The speed-up of a whole training step over the same model dense: forward, backward and Adam.

Run `python -m benchmarks.training_step [--help]`.
"""

import argparse
import os
import statistics
from typing import Any

import jax
import optax

import jaxsparse
from benchmarks.timing import Timed, looping, seconds
from benchmarks.transformer import LENGTH, Transformer, trainer

UPDATE_EVERY = 100  # what the figures assume
_TIMED_STEPS = 12  # a run updates its masks on the last of these


def stepping(options: Any, sparsity: Any, backend: str | None = None) -> Timed:
    """One more step on each call."""
    model = Transformer(options.width, options.depth, options.dtype)
    step, start = trainer(model, sparsity, optax.adam(1e-4), not options.chain, backend)
    length = min(LENGTH, options.tokens)
    tokens = jax.random.randint(jax.random.key(1), (options.tokens // length, length + 1), 0, 256)
    return looping(step, start, tokens, 1.0)


def speed_up(options: Any, level: float, dense: Timed | None) -> float:
    """Prints the times, measured in alternation. RigL's dense update step counts its share."""
    sparsity = jaxsparse.rigl(
        level, {"freq": _TIMED_STEPS}, pattern=options.pattern, distribution=options.distribution
    )
    sparse = stepping(options, sparsity, options.backend)
    dense = dense or stepping(options, sparsity)
    *pairs, (other_update, update) = [
        (seconds(dense), seconds(sparse)) for _ in range(_TIMED_STEPS)
    ]
    unit, ordinary = (statistics.median(times[2:]) for times in zip(*pairs))
    mean = ordinary + (update - ordinary) / UPDATE_EVERY
    unit += (other_update - unit) / UPDATE_EVERY if options.masked else 0
    print(
        f"{level:4.0%}: {unit / mean:.2f}x   dense {1e3 * unit:.1f} ms, sparse "
        f"{1e3 * ordinary:.1f} ms, with a mask update {1e3 * update:.0f} ms",
        flush=True,
    )
    return unit / mean


def draw(path: str, options: Any, speed_ups: dict[float, float]) -> None:
    """Saves a bar for each level."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.1), dpi=130, layout="constrained")
    axes = figure.subplots()
    labels, heights = ["dense", *(f"{level:.0%}" for level in speed_ups)], [1, *speed_ups.values()]
    bars = axes.bar(labels, heights, color=["#9aa0a6"] + ["#1a73e8"] * len(speed_ups))
    axes.bar_label(bars, fmt="%.1fx", fontsize=12, padding=2)
    axes.set(xlabel="sparsity (RigL)", yticks=[], ymargin=0.12)
    axes.spines[["left", "right", "top"]].set_visible(False)
    figure.suptitle("Speed of a whole training step", weight="bold")
    axes.set_title(
        f"Transformer of width {options.width}, {options.tokens} tokens, Adam, "
        f"{os.cpu_count()} CPU cores, JAX {jax.__version__}",
        fontsize=9,
    )
    figure.savefig(path)


def main() -> None:
    """Measures each level."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("levels", nargs="*", type=float, default=[0.5, 0.7, 0.8, 0.9, 0.95, 0.98])
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--dtype", default="float32", help="of the products; weights stay float32")
    parser.add_argument("--pattern", default="unstructured")
    parser.add_argument("--distribution", default="uniform")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--chain", action="store_true", help="optax.chain in place of compact")
    parser.add_argument(
        "--masked", action="store_true", help="against RigL with jax.value_and_grad"
    )
    parser.add_argument("--picture", metavar="PNG", help="draws the result")
    options = parser.parse_args()
    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}, {vars(options)}")
    dense = None if options.masked else stepping(options, None)
    speed_ups = {level: speed_up(options, level, dense) for level in options.levels}
    if options.picture:
        draw(options.picture, options, speed_ups)


if __name__ == "__main__":
    main()
