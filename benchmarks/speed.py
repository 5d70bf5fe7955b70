"""Speed, as ratios within one run: `python -m benchmarks.speed [section ...]`.

The unit is one donated, jitted dense `optax.adam` step on the same parameters.
"""

import argparse
import json
import os
import pathlib
import subprocess
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxsparse
from benchmarks import models
from benchmarks.timing import (
    MODELS,
    looping,
    make_params,
    ratio,
    seconds,
    step_function,
    training,
    transformer,
)
from jaxsparse import compact, gmp, rigl, static, ste

ADAM = optax.adam(1e-3)
RARELY, ALWAYS = {"freq": 10**6}, {"freq": 1}
RAMP = {"type": "cubic", "init": 0.8, "final": 0.9, "end": 10**6}
ENTRANCES = ("apply_updates", "enforce")


def show(label: str, *cells: str) -> None:
    """One line of a table."""
    print(f"{label:44}", *(f"{cell:>15}" for cell in cells), flush=True)


class Bench:
    """One parameter set with its unit."""

    def __init__(self, model: str) -> None:
        self.params, self.grads = (make_params(*MODELS[model], seed=seed) for seed in (0, 1))
        self.unit = training(ADAM, "dense", self.params, self.grads)

    def step(self, tx: Any, entrance: str = "apply_updates") -> str:
        """The cost of a step of a whole chain."""
        return self.call(training(tx, entrance, self.params, self.grads))

    def stage(self, stage: Any, entrance: str = "apply_updates") -> str:
        """The cost of a step with `stage` ahead of Adam."""
        return self.step(optax.chain(stage, ADAM), entrance)

    def call(self, function: Callable[[], Any]) -> str:
        """The cost of any call."""
        return f"{ratio(function, self.unit):.2f}x"


def sorted_top(scores: jax.Array, k: Any) -> jax.Array:
    """The plain baseline: top-k by sorting."""
    order = jnp.argsort(-scores.ravel())
    chosen = jnp.zeros(scores.size, bool).at[order].set(jnp.arange(scores.size) < k)
    return chosen.reshape(scores.shape)


def sorted_rigl(layer: jaxsparse.Layer) -> jax.Array:
    """RigL on the sort-based top-k."""
    kept = sorted_top(abs(layer.weights), jnp.round(0.7 * layer.count))
    return sorted_top(jnp.where(kept, jnp.inf, abs(layer.grads)), layer.count)


def init_time(params: Any) -> float:
    """The seconds of RigL's eager `init`, with nothing compiled yet."""
    jax.clear_caches()
    return seconds(lambda: rigl(0.9, ALWAYS).init(params))


def steps() -> None:
    """Ordinary and update steps on 28M parameters at 90%."""
    bench = Bench("28M")
    show("", *ENTRANCES)
    for label, stage in {
        "static": static(0.9),
        "gmp, ordinary step": gmp(RAMP, RARELY),
        "set, ordinary step": jaxsparse.set(0.9, RARELY),
        "rigl, ordinary step": rigl(0.9, RARELY),
        "rigl, update step": rigl(0.9, ALWAYS),
    }.items():
        show(label, *(bench.stage(stage, entrance) for entrance in ENTRANCES))


def topk() -> None:
    """`topk_mask` against `jnp.argsort`, for the top 10%."""
    for size in 2**20, 2**22, 2**24:
        scores = abs(make_params([(size,)])["dense0"]["kernel"])
        sort = jax.jit(jnp.argsort).lower(scores).compile()
        select = jax.jit(jaxsparse.topk_mask).lower(scores, size // 10).compile()
        ours = sorted(seconds(lambda: select(scores, size // 10)) for _ in range(5))[2]  # noqa: B023
        show(f"{size:,} entries", f"{seconds(lambda: sort(scores)) / ours:.0f}x faster")  # noqa: B023


def overheads() -> None:
    """Trace and compile time on 192 tensors; scratch memory and eager `init` on 28M parameters."""
    tx = optax.chain(rigl(0.9, {"freq": 100}), ADAM)

    def compiled(tx: Any, entrance: str, params: Any) -> Any:
        return (
            step_function(tx, entrance)
            .lower(params, jax.eval_shape(tx.init, params), params)
            .compile()
        )

    def compile_time(tx: Any, entrance: str) -> float:
        jax.clear_caches()
        state = jax.eval_shape(tx.init, many)
        return seconds(lambda: step_function(tx, entrance).lower(many, state, many).compile())

    many, params = make_params(transformer(272, 32)), make_params(*MODELS["28M"])
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    show("", *ENTRANCES)
    times = [
        sorted(compile_time(tx, e) / compile_time(ADAM, "dense") for _ in range(3))
        for e in ENTRANCES
    ]
    show("rigl, trace and compile, against dense", *(f"{each[1]:.1f}x" for each in times))
    scratch = (compiled(tx, e, params).memory_analysis().temp_size_in_bytes for e in ENTRANCES)
    show("rigl, scratch memory, against the parameters", *(f"{n / size:.2f}x" for n in scratch))
    show("rigl, eager init with compilation", f"{init_time(params):.2f} s")


def features() -> None:
    """Every other feature, on 28M parameters."""
    bench = Bench("28M")
    show("", *ENTRANCES)
    for label, stage in {
        "selective_grad": jaxsparse.selective_grad(),
        "compress": jaxsparse.compress("mx8", "*"),
        "ste, ordinary step": ste(0.9, RARELY),
    }.items():
        show(label, *(bench.stage(stage, entrance) for entrance in ENTRANCES))
    for label, stage in {
        "gmp": gmp(RAMP),
        "set": jaxsparse.set(0.9, ALWAYS),
        "ste": ste(0.9),
        "ste 2:4": ste(pattern="2:4"),
        "rigl 2:4": rigl(None, ALWAYS, pattern="2:4"),
        "rigl 4x4": rigl(0.9, ALWAYS, pattern="4x4"),
        "rigl channel": rigl(0.9, ALWAYS, pattern="channel"),
        "rigl erk": rigl(0.9, ALWAYS, distribution="erk"),
        "rigl global": rigl(0.9, ALWAYS, distribution="global"),
    }.items():
        show(f"{label}, update step", bench.stage(stage))
    params, state = jaxsparse.apply_masks(bench.params, static(0.9).init(bench.params))
    show("prune, eager with compilation", bench.call(lambda: jaxsparse.prune(bench.params, 0.9)))
    show("metrics", bench.call(lambda: jaxsparse.metrics(state)))
    show("report", bench.call(lambda: str(jaxsparse.report(params, state))))


def frameworks() -> None:
    """An ordinary RigL step in each framework, against dense Adam in the same framework."""
    params, grads = (make_params(*MODELS["28M"], seed=seed) for seed in (0, 1))
    sparse = jaxsparse.enforce(optax.chain(rigl(0.9, RARELY), ADAM))
    for label, make in ("TrainState", models.train_state), ("nnx.Optimizer", models.nnx_optimizer):
        try:
            show(label, f"{ratio(*(make(tx, params, grads) for tx in (sparse, ADAM))):.2f}x")
        except ImportError as error:
            show(label, f"not run: {error}")


def sizes() -> None:
    """Other sizes, shapes and dtypes."""
    show("", "static", "rigl", "rigl update", "compress")
    for model in "10K", "250M", "odd", "conv", "bf16":
        bench = Bench(model)
        stages = static(0.9), rigl(0.9, RARELY), rigl(0.9, ALWAYS), jaxsparse.compress("mx8", "*")
        show(model, *map(bench.stage, stages))


def end_to_end() -> None:
    """200 whole training steps of a small transformer, with RigL every 100, against dense."""
    tx = optax.chain(rigl(0.9, {"freq": 100}), ADAM)
    runs = [looping(*models.language_model(each)) for each in (jaxsparse.enforce(tx), ADAM)]
    times = [[seconds(run) for run in runs] for _ in range(203)][3:]
    sparse, dense = map(sum, zip(*times))
    show("rigl", f"{sparse / dense:.3f}x")


def packed() -> None:
    """`compact`, on 28M parameters."""
    bench = Bench("28M")

    def state_size(tx: Any) -> int:
        leaves = jax.tree.leaves(jax.eval_shape(tx.init, bench.params))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)

    show("", "rigl", "state")
    for level in 0.5, 0.75, 0.9, 0.95, 0.98:
        tx = compact(rigl(level, RARELY), ADAM)
        show(f"{level:.0%}", bench.step(tx), f"{state_size(ADAM) / state_size(tx):.1f}x smaller")
    show("95%, static", bench.step(compact(static(0.95), ADAM)))
    show("95%, through enforce", bench.step(compact(rigl(0.95, RARELY), ADAM), "enforce"))
    show("95%, update step", bench.step(compact(rigl(0.95, ALWAYS), ADAM)))


def shipping() -> None:
    """File sizes at 90%, and how much faster a 4096-square layer runs sparse."""
    params = make_params(*MODELS["28M"])
    for label, stages in ("file", []), ("file with mx8-e4m3", [jaxsparse.compress("mx8", "*")]):
        state = optax.chain(static(0.9), *stages).init(params)
        show(label, *models.file_figures(*jaxsparse.apply_masks(params, state)))

    def layer(params: Any, x: jax.Array) -> jax.Array:
        return x @ params["dense0"]["kernel"]

    dense, sparse, batches = (
        jax.jit(layer),
        jax.jit(jaxsparse.run_sparse(layer)),
        (1, 32, 256, 1024),
    )
    show("speed-up at batch", *map(str, batches))
    for level in 0.7, 0.8, 0.85, 0.9, 0.98:
        pruned = jaxsparse.prune(make_params([(4096, 4096)]), level)
        converted, cells = jaxsparse.to_sparse(pruned, min_sparsity=0), []
        for x in (jax.random.normal(jax.random.key(0), (batch, 4096)) for batch in batches):
            cells.append(ratio(lambda: dense(pruned, x), lambda: sparse(converted, x), 1))  # noqa: B023
        show(f"{level:.0%}", *(f"{cell:.1f}x" for cell in cells))


def baselines(cerebras: str | None) -> None:
    """RigL on a sort-based top-k and, on request, cerebras-pytorch, on 28M parameters at 90%."""
    bench = Bench("28M")
    unit = sorted(seconds(bench.unit) for _ in range(21))[10]
    by_sorting = optax.chain(jaxsparse.dynamic(sorted_rigl, 0.9), ADAM)
    step = training(by_sorting, "apply_updates", bench.params, bench.grads)
    show("sort-based rigl, update step", f"{min(seconds(step), seconds(step)) / unit:.0f}x")
    if cerebras:
        script = pathlib.Path(__file__).with_name("cerebras_peer.py")
        command = [cerebras, str(script), json.dumps(MODELS["28M"][0])]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        for label, time in json.loads(output.splitlines()[-1]).items():
            show(f"cerebras, {label}", f"{time / unit:.0f}x", f"{time:.2f} s")
        show("jaxsparse, rigl, init", "", f"{init_time(bench.params):.2f} s")


def main() -> None:
    """Runs the chosen sections."""
    every = [steps, topk, overheads, features, frameworks, sizes, end_to_end, packed, shipping]
    sections: dict[str, Any] = {section.__name__: section for section in [*every, baselines]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; default: all")
    parser.add_argument("--cerebras", metavar="PYTHON", help="a Python that has cerebras-pytorch")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"unknown sections {sorted(unknown)}; choose from {', '.join(sections)}")
    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}, {os.cpu_count()} cores")
    for name in options.sections or sections:
        print(f"\n{name}: {sections[name].__doc__}")
        sections[name](*[options.cerebras] * (name == "baselines"))


if __name__ == "__main__":
    main()
