"""Speed, as ratios within one run: `python -m benchmarks.speed [section ...]`.

The unit is one donated, jitted dense `optax.adam` step on the same parameters. In brackets is the
scratch memory that a step reserves, in units of the parameters.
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
from benchmarks import jaxpruner_peer, trainers
from benchmarks.timing import (
    MODELS,
    looping,
    make_params,
    ratio,
    seconds,
    show,
    step_function,
    training,
)
from jaxsparse import compact, gmp, rigl, static, ste

ADAM = optax.adam(1e-3)
RARELY, ALWAYS = {"freq": 10**6}, {"freq": 1}
RAMP = {"type": "cubic", "init": 0.8, "final": 0.9, "end": 10**6}
ENTRANCES = ("apply_updates", "enforce")


class Bench:
    """One parameter set with its unit."""

    def __init__(self, model: str) -> None:
        self.params, self.grads = (make_params(*MODELS[model], seed=seed) for seed in (0, 1))
        self.unit = training(ADAM, "dense", self.params, self.grads)

    def step(self, tx: Any, entrance: str = "apply_updates") -> str:
        """The cost of a step of a whole chain, and its scratch memory."""
        step, params = step_function(tx, entrance), jax.tree.map(jnp.copy, self.params)
        carry = params, tx.init(params)
        memory = step.lower(*carry, self.grads).compile().memory_analysis()
        scratch = memory.temp_size_in_bytes / sum(x.nbytes for x in jax.tree.leaves(params))
        return f"{self.call(looping(step, carry, self.grads))} ({scratch:.2f})"

    def stage(self, stage: Any, entrance: str = "apply_updates") -> str:
        """The cost of a step with `stage` ahead of Adam."""
        return self.step(optax.chain(stage, ADAM), entrance)

    def call(self, function: Callable[[], Any]) -> str:
        """The cost of any call."""
        return f"{ratio(function, self.unit):.2f}x"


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


def features() -> None:
    """Every other feature, on 28M parameters."""
    bench = Bench("28M")
    show("", *ENTRANCES)
    for label, stage in {
        "selective_grad": jaxsparse.selective_grad(),
        "compress": jaxsparse.compress("mx8", "*"),
        "ste, ordinary step": ste(0.9, RARELY),
        "movement, ordinary step": gmp(RAMP, RARELY, score="movement"),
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
        "rigl fan_in": rigl(0.9, ALWAYS, pattern="fan_in"),
        "rigl erk": rigl(0.9, ALWAYS, distribution="erk"),
        "rigl global": rigl(0.9, ALWAYS, distribution="global"),
    }.items():
        show(f"{label}, update step", bench.stage(stage))


def frameworks() -> None:
    """An ordinary RigL step in each framework, against dense Adam in the same framework."""
    params, grads = (make_params(*MODELS["28M"], seed=seed) for seed in (0, 1))
    sparse = jaxsparse.enforce(optax.chain(rigl(0.9, RARELY), ADAM))
    for label, make in (
        ("TrainState", trainers.train_state),
        ("nnx.Optimizer", trainers.nnx_optimizer),
    ):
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


def peers(cerebras: str | None, jaxpruner: str | None) -> None:
    """JaxPruner and cerebras-pytorch, where they are given, on 28M parameters at 90%."""
    bench = Bench("28M")
    unit = sorted(seconds(bench.unit) for _ in range(21))[10]
    if jaxpruner:
        package = jaxpruner_peer.load(jaxpruner)
        for label, freq in ("static", None), ("rigl, ordinary step", 10**6):
            step = jaxpruner_peer.training(package, freq, bench.params, bench.grads)
            show(f"jaxpruner, {label}", bench.call(step))
        step = jaxpruner_peer.training(package, 1, bench.params, bench.grads)
        seconds(step)  # step 0 compiles, and is no update step
        show("jaxpruner, rigl, update step", f"{seconds(step) / unit:.0f}x")
    if cerebras:
        script = pathlib.Path(__file__).with_name("cerebras_peer.py")
        command = [cerebras, str(script), json.dumps(MODELS["28M"][0])]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        for label, time in json.loads(output.splitlines()[-1]).items():
            show(f"cerebras, {label}", f"{time / unit:.0f}x", f"{time:.2f} s")
        show("jaxsparse, rigl, init", "", f"{init_time(bench.params):.2f} s")


def main() -> None:
    """Runs the chosen sections."""
    every = [steps, topk, features, frameworks, sizes, packed]
    sections: dict[str, Any] = {section.__name__: section for section in [*every, peers]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; default: all")
    parser.add_argument("--cerebras", metavar="PYTHON", help="a Python that has cerebras-pytorch")
    parser.add_argument("--jaxpruner", metavar="FOLDER", help="a checkout of JaxPruner")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"unknown sections {sorted(unknown)}; choose from {', '.join(sections)}")
    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}, {os.cpu_count()} cores")
    for name in options.sections or sections:
        print(f"\n{name}: {sections[name].__doc__}")
        sections[name](*[options.cerebras, options.jaxpruner] * (name == "peers"))


if __name__ == "__main__":
    main()
