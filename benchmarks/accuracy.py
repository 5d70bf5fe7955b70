"""LeNet-300-100 on Fashion-MNIST, hidden layers sparse: `python -m benchmarks.accuracy`.

The data is Zalando Research's, from Debian's package dataset-fashion-mnist.
"""

import argparse
import functools
import gzip
import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxsparse

STEPS, BATCH, LAST_UPDATE = 3000, 128, 2250
LAYERS = {"hidden1": (784, 300), "hidden2": (300, 100), "head": (100, 10)}
UPDATE = {"freq": 100, "stop": LAST_UPDATE}
DROP = {"type": "cosine", "init": 0.3, "half_period": LAST_UPDATE}
METHODS = ("dense", "static", "set", "rigl", "gmp", "ste", "ste-100")


def config(method: str, level: float) -> dict[str, Any]:
    """The recipe of one method."""
    rewiring = {"sparsity": level, "update": UPDATE, "drop_fraction": DROP}
    ramp = {"sparsity": {"type": "cubic", "final": level, "end": 2200}, "update": UPDATE}
    options = {
        "static": {"sparsity": level},
        "set": rewiring,
        "rigl": rewiring,
        "gmp": ramp,
        "ste": ramp | {"update": None},
        "ste-100": ramp | {"algorithm": "ste"},
    }
    if method == "dense":
        return {"sparsity": None}
    return {"algorithm": method, "param_filter": "hidden*.kernel", **options[method]}


def read(folder: pathlib.Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """The images and labels of one split."""

    def body(kind: str, header: int) -> np.ndarray:
        data = gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    return body("images-idx3", 16).reshape(-1, 784).astype(np.float32), body("labels-idx1", 8)


def forward(params: Any, x: jax.Array) -> jax.Array:
    """The logits."""
    for name in LAYERS:
        x = x @ params[name]["kernel"] + params[name]["bias"]
        x = x if name == "head" else jax.nn.relu(x)
    return x


def train(spec: dict[str, Any], seed: jax.Array, x: jax.Array, y: jax.Array) -> Any:
    """The weights after one run."""
    *keys, order = jax.random.split(jax.random.key(seed), len(LAYERS) + 1)
    params = {
        name: {"kernel": jax.nn.initializers.he_normal()(key, shape), "bias": jnp.zeros(shape[1])}
        for key, (name, shape) in zip(keys, LAYERS.items())
    }
    adam = optax.adam(optax.cosine_decay_schedule(3e-3, STEPS))
    tx = optax.chain(jaxsparse.sparsify(spec, seed=seed), adam)

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(
            forward(params, x[batch]), y[batch]
        ).mean()

    def step(carry: Any, batch: jax.Array) -> tuple[Any, None]:
        params, state = carry
        updates, state = tx.update(jax.grad(loss)(params, batch), state, params)
        return jaxsparse.apply_updates(params, updates, state), None

    batches = jax.random.randint(order, (STEPS, BATCH), 0, len(x))
    return jax.lax.scan(step, jaxsparse.apply_masks(params, tx.init(params)), batches)[0][0]


def main() -> None:
    """Prints test accuracy, as the mean and the sample deviation over the seeds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=pathlib.Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--levels", type=float, nargs="+", default=[0.9, 0.98])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    (x, y), (x_test, y_test) = read(options.data, "train"), read(options.data, "t10k")
    x, x_test = ((images - x.mean()) / x.std() for images in (x, x_test))

    for method in METHODS:
        for level in [0.0] if method == "dense" else options.levels:
            run = jax.jit(functools.partial(train, config(method, level)))
            results = [run(seed, x, y.astype(np.int32)) for seed in range(options.seeds)]
            scores = [100 * np.mean(forward(p, x_test).argmax(-1) == y_test) for p in results]
            zeros = np.mean([np.mean(p["hidden1"]["kernel"] == 0) for p in results])
            print(
                f"{method:7} target {level:4.0%}  zeros {zeros:6.1%}  "
                f"accuracy {np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
