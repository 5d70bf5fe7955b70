"""Trains a small Flax model on scikit-learn's digits, dense and sparse.

Run `python -m jaxsparse.demo [config.yaml]`. It needs the extra `demo`.
"""

import argparse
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


class MLP(nn.Module):
    """64 pixels to 10 digits, through the layers hidden1, hidden2 and head."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for name in ("hidden1", "hidden2"):
            x = nn.relu(nn.Dense(128, kernel_init=nn.initializers.he_normal(), name=name)(x))
        return nn.Dense(10, name="head")(x)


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

    def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(MLP().apply(params, x), y).mean()

    @jax.jit
    def step(params: Any, opt_state: Any, x: jax.Array, y: jax.Array) -> tuple[Any, Any]:
        updates, opt_state = tx.update(jax.grad(loss)(params, x, y), opt_state, params)
        return jaxsparse.apply_updates(params, updates, opt_state)

    for batch in np.random.default_rng(0).integers(len(x), size=(STEPS, BATCH)):
        params, opt_state = step(params, opt_state, x[batch], y[batch])
        progress.update()
    return params, opt_state


def main() -> None:
    """Trains with each method, and prints held-out accuracy and measured sparsity."""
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
    print("\n".join(lines))


def _zeros(tree: Any) -> float:
    return float(np.concatenate([np.ravel(leaf) == 0 for leaf in jax.tree.leaves(tree)]).mean())


if __name__ == "__main__":
    main()
