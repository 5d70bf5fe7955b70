"""What it costs to get to RigL's first step: `python -m benchmarks.compiling [case ...]`.

Each figure is from a new process, with Adam as the optimizer. Linux only, for peak memory.
"""

import functools
import sys
from typing import Any

import jax
import optax

import jaxsparse
from benchmarks.timing import (
    Shapes,
    in_new_process,
    make_params,
    seconds,
    seconds_and_peak,
    show,
    step_function,
    transformer,
)

CASES: dict[str, Shapes] = {
    "192 tensors": transformer(272, 32),
    "200 tensors": transformer(64, 34)[:200],
    "1000 tensors": transformer(64, 167)[:1000],
    "2000 tensors": transformer(64, 334)[:2000],
    "40 shapes": [(256 + 8 * i, 512) for i in range(40)],
    "100 shapes": [(64 + 8 * i, 96) for i in range(100)],
    "100 rules": [(96, 96)] * 100,
}


def sparsifier(case: str, params: Any) -> Any:
    """RigL at 90%, or with a level of its own for each parameter."""
    update = {"freq": 100}
    if "rules" not in case:
        return jaxsparse.rigl(0.9, update)
    levels = {f"{name}.kernel": 0.5 + i / 250 for i, name in enumerate(params)}
    return jaxsparse.group({name: jaxsparse.rigl(level, update) for name, level in levels.items()})


def start(case: str, entrance: str) -> tuple[float, float, float, int]:
    """Seconds for the masks' `init`, for Adam's, and to trace and compile; and the last's peak."""
    params, adam = make_params(CASES[case]), optax.adam(1e-3)
    tiny = make_params([(2, 2)])
    step_function(adam, "dense").lower(tiny, adam.init(tiny), tiny).compile()  # starts the compiler
    links = [optax.identity() if entrance == "dense" else sparsifier(case, params), adam]
    inits = [functools.cache(functools.partial(link.init, params)) for link in links]
    masks, moments = map(seconds, inits)
    step, state = step_function(optax.chain(*links), entrance), tuple(init() for init in inits)
    return masks, moments, *seconds_and_peak(lambda: step.lower(params, state, params).compile())


def main() -> None:
    """Prints a row for each case."""
    print(f"JAX {jax.__version__}")
    show("", "RigL's init", "trace, compile", "all, against dense", "peak memory")
    for case in sys.argv[1:] or CASES:
        *dense, _ = in_new_process(start, case, "dense")
        *ours, peak = in_new_process(start, case, "apply_updates")
        cells = f"{ours[0]:.1f} s", f"{ours[2]:.1f} s", f"{sum(ours) / sum(dense):.1f}x"
        show(case, *cells, f"{peak / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
