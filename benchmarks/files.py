"""Size, time and peak memory of `save` and `load`, for one 32 MB tensor.

    python -m benchmarks.files

Times are medians of interleaved runs, as ratios to the file with a mask alone. Peak memory is
what a call adds to a process that already holds its input. Linux only, for /proc.
"""

import functools
import pathlib
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import optax

import jaxsparse
from benchmarks.timing import in_new_process, seconds, seconds_and_peak

SHAPE, ROUNDS = (2048, 4096), 9
CASES = {
    "90% sparse": (0.9, None),
    "90% sparse, mx8": (0.9, "mx8"),
    "dense, mx8": (None, "mx8"),
    "dense, mxfp4": (None, "mxfp4"),
    "dense": (None, None),
}


def weights(level: float | None, format: str | None) -> Any:
    """A tensor at this level of sparsity, on this format's grid."""
    params = {"kernel": jax.random.normal(jax.random.key(0), SHAPE)}
    stages = [jaxsparse.sparsify(level)] + ([jaxsparse.compress(format, "*")] if format else [])
    return jax.block_until_ready(
        jaxsparse.apply_masks(params, optax.chain(*stages).init(params))[0]
    )


def peak_bytes(call: Callable[..., Any], path: pathlib.Path, *args: Any) -> int:
    """How far one call raises the resident memory. Run it in a new process."""
    jaxsparse.save(small := path.with_suffix(".small"), {"w": jax.numpy.eye(2)})
    jaxsparse.load(small)  # imports and JAX's start are not the call's own
    return seconds_and_peak(lambda: call(path, *args))[1]


def main() -> None:
    """Prints a row for each case."""
    models = {name: weights(*case) for name, case in CASES.items()}
    tensor = 4 * SHAPE[0] * SHAPE[1]
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: pathlib.Path(folder, f"{i}.safetensors") for i, name in enumerate(CASES)}
        saves: dict[str, list[float]] = {name: [] for name in CASES}
        loads: dict[str, list[float]] = {name: [] for name in CASES}
        for _ in range(ROUNDS):
            for name, params in models.items():
                saves[name].append(seconds(functools.partial(jaxsparse.save, paths[name], params)))
                loads[name].append(seconds(functools.partial(jaxsparse.load, paths[name])))
        mask_save, mask_load = (statistics.median(t["90% sparse"]) for t in (saves, loads))
        print(f"With a mask alone: save {mask_save * 1e3:.0f} ms, load {mask_load * 1e3:.0f} ms")
        print("| Weights | Smaller by | Time, save | Time, load | Memory, save | Memory, load |")
        for name, path in paths.items():
            on_host = jax.device_get(models[name])
            figures = [
                tensor / path.stat().st_size,
                statistics.median(saves[name]) / mask_save,
                statistics.median(loads[name]) / mask_load,
                in_new_process(peak_bytes, jaxsparse.save, path, on_host) / tensor,
                in_new_process(peak_bytes, jaxsparse.load, path) / tensor,
            ]
            print(f"| {name} |", " | ".join(f"{figure:.1f}x" for figure in figures), "|")


if __name__ == "__main__":
    main()
