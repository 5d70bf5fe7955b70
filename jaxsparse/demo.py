"""Trains a small Flax model on scikit-learn's digits, dense and sparse, and times a wide one.

Run `python -m jaxsparse.demo [config.yaml]`. It needs the extra `demo`.
"""

import argparse
import functools
import statistics
import time
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import jaxsparse

STEPS, BATCH = 1000, 64
HIDDEN = "hidden*.kernel"
WIDE, TIMED_STEPS = 3072, 12


class MLP(nn.Module):
    """64 pixels to 10 digits, through the layers hidden1, hidden2 and head."""

    width: int = 128

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for name in ("hidden1", "hidden2"):
            x = nn.relu(nn.Dense(self.width, kernel_init=nn.initializers.he_normal(), name=name)(x))
        return nn.Dense(10, name="head")(x)

    @nn.nowrap
    def loss(self, params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        """The mean cross-entropy."""
        logits = jnp.asarray(self.apply(params, x))
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def methods() -> dict[str, Any]:
    """Each algorithm, with the hidden layers 95% sparse."""
    update = {"freq": 50, "stop": 750}
    return {
        "static": jaxsparse.static(0.95, param_filter=HIDDEN),
        "gmp": jaxsparse.gmp(
            {"type": "cubic", "final": 0.95, "end": 600}, update, param_filter=HIDDEN
        ),
        "set": jaxsparse.set(0.95, update, param_filter=HIDDEN),
        "rigl": jaxsparse.rigl(0.95, update, param_filter=HIDDEN),
        "ste": jaxsparse.ste(0.95, param_filter=HIDDEN),
    }


def train(method: Any, params: Any, x: np.ndarray, y: np.ndarray, progress: Any) -> tuple[Any, Any]:
    """The weights and the optimizer state after `STEPS` steps."""
    tx = optax.chain(method, optax.adam(optax.cosine_decay_schedule(1e-2, STEPS)))
    params, opt_state = jaxsparse.apply_masks(params, tx.init(params))

    @jax.jit
    def step(params: Any, opt_state: Any, x: jax.Array, y: jax.Array) -> tuple[Any, Any]:
        updates, opt_state = tx.update(jax.grad(MLP().loss)(params, x, y), opt_state, params)
        return jaxsparse.apply_updates(params, updates, opt_state)

    for batch in np.random.default_rng(0).integers(len(x), size=(STEPS, BATCH)):
        params, opt_state = step(params, opt_state, x[batch], y[batch])
        progress.update()
    return params, opt_state


def step_time(sparsity: Any, x: np.ndarray, y: np.ndarray) -> float:
    """The seconds that a training step of a wide model takes, on the whole training set."""
    model, tx = MLP(WIDE), jaxsparse.compact(sparsity, optax.adam(1e-3))
    params = model.init(jax.random.key(0), x[:1])
    params, opt_state = jaxsparse.apply_masks(params, tx.init(params))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, opt_state: Any, x: jax.Array, y: jax.Array) -> tuple[Any, Any]:
        _, grads = jaxsparse.value_and_grad(model.loss, sparsity)(params, opt_state, x, y)
        updates, opt_state = tx.update(grads, opt_state, params)
        return jaxsparse.apply_updates(params, updates, opt_state)

    times = []
    for _ in range(TIMED_STEPS):
        start = time.perf_counter()
        params, opt_state = jax.block_until_ready(step(params, opt_state, x, y))
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    """Trains with each method, and prints held-out accuracy, measured sparsity and speed."""
    parser = argparse.ArgumentParser(prog="python -m jaxsparse.demo", description=MLP.__doc__)
    parser.add_argument("config", nargs="?", help="a YAML or JSON config to compare with dense")
    config = parser.parse_args().config

    x, y = load_digits(return_X_y=True)
    x = ((x - x.mean()) / x.std()).astype(np.float32)
    x, x_test, y, y_test = train_test_split(x, y, test_size=0.25, random_state=0, stratify=y)
    start = MLP().init(jax.random.key(0), x[:1])
    runs: dict[str, Any] = {"dense": jaxsparse.sparsify(None)}
    if config is None:
        runs |= methods()
    else:
        try:
            runs["config"] = jaxsparse.from_config(config)
            runs["config"].init(start)
        except (OSError, ValueError) as error:
            parser.error(str(error))

    lines = [f"{'method':8}{'accuracy':>10}{'hidden zeros':>14}{'all zeros':>11}"]
    with tqdm(total=len(runs) * STEPS, unit="step", leave=False) as progress:
        for name, method in runs.items():
            progress.set_description(name)
            params, opt_state = train(method, start, x, y, progress)
            accuracy = (jnp.argmax(jnp.asarray(MLP().apply(params, x_test)), -1) == y_test).mean()
            hidden = [params["params"][layer]["kernel"] for layer in ("hidden1", "hidden2")]
            lines.append(f"{name:8}{accuracy:10.1%}{_zeros(hidden):14.1%}{_zeros(params):11.1%}")
    if config is not None:
        print(jaxsparse.report(params, opt_state), end="\n\n")
    print("\n".join(lines), flush=True)
    if config is None:
        dense, sparse = (step_time(runs[name], x, y) for name in ("dense", "rigl"))
        print(
            f"\nA step at width {WIDE}: {1e3 * dense:.0f} ms dense, {1e3 * sparse:.0f} ms with "
            f"rigl and value_and_grad ({dense / sparse:.1f}x the speed)"
        )


def _zeros(tree: Any) -> float:
    return float(np.concatenate([np.ravel(leaf) == 0 for leaf in jax.tree.leaves(tree)]).mean())


if __name__ == "__main__":
    main()
