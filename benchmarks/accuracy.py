"""Test accuracy on Fashion-MNIST of each method and recipe: `python -m benchmarks.accuracy`.

The recipes, and the training loop, are the code of docs/recipes.md. The data is Zalando
Research's, from Debian's package dataset-fashion-mnist.
"""

import argparse
import gzip
import itertools
import pathlib
import re
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxsparse

PAGE = pathlib.Path(__file__).parents[1] / "docs/recipes.md"
BATCH = 128
# name: (widths, steps, optimizer)
MODELS = {
    "lenet": ([784, 300, 100, 10], 3000, optax.adam(optax.cosine_decay_schedule(3e-3, 3000))),
    "deep": ([784, 256, 256, 256, 256, 256, 10], 300, optax.sgd(0.05, momentum=0.9)),
}
# Sparsifiers, in the page's terms
METHODS = {
    "dense": "dense",
    "static": "jaxsparse.static(level, param_filter=hidden)",
    "set": "jaxsparse.set(level, update, drop, param_filter=hidden)",
    "rigl": "jaxsparse.rigl(level, update, drop, param_filter=hidden)",
    "gmp": "jaxsparse.gmp(ramp, update, param_filter=hidden)",
    "ste": "jaxsparse.ste(ramp, param_filter=hidden)",
    "ste every 100 steps": "jaxsparse.ste(ramp, update, param_filter=hidden)",
}
WITHOUT_LEVEL = ("dense", "SR-STE")


def programs() -> tuple[str, dict[str, str]]:
    """The page's training loop, and for each method the code that sets `trained`."""
    shared, *sections = PAGE.read_text().split("\n## ")
    blocks = re.compile(r"```python\n(.*?)```", re.DOTALL)
    found = {}
    for name, sparsifier in METHODS.items():
        found[name] = f"trained = train({sparsifier}, params, rescale)"
    for section in sections:
        if "trained" in (code := "".join(blocks.findall(section))):
            found[section.partition("\n")[0]] = code
    return blocks.findall(shared)[-1], found


def read(folder: pathlib.Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """The images and labels of one split."""

    def body(kind: str, header: int) -> np.ndarray:
        data = gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    return body("images-idx3", 16).reshape(-1, 784).astype(np.float32), body("labels-idx1", 8)


def forward(params: Any, x: jax.Array) -> jax.Array:
    """The logits."""
    for i in range(1, len(params)):
        x = jax.nn.relu(x @ params[f"hidden{i}"]["kernel"] + params[f"hidden{i}"]["bias"])
    return x @ params["head"]["kernel"] + params["head"]["bias"]


def loss(params: Any, batch: Any) -> jax.Array:
    """The cross-entropy."""
    logits = forward(params, batch["x"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()


def setting(model: str, seed: int, x: np.ndarray, y: np.ndarray) -> dict[str, Any]:
    """The names that the page's first block defines, for this model and data."""
    widths, steps, optimizer = MODELS[model]
    names = [*(f"hidden{i}" for i in range(1, len(widths) - 1)), "head"]
    keys, init = jax.random.split(jax.random.key(seed), len(names)), jax.nn.initializers.he_normal()
    params = {
        name: {"kernel": init(key, shape), "bias": jnp.zeros(shape[1])}
        for key, name, shape in zip(keys, names, itertools.pairwise(widths))
    }
    order = np.random.default_rng(seed).integers(len(x), size=(steps, BATCH))
    batches = {"x": jnp.asarray(x[order]), "y": jnp.asarray(y[order], jnp.int32)}
    return {
        **{"jax": jax, "jnp": jnp, "optax": optax, "jaxsparse": jaxsparse},
        **{"forward": forward, "loss": loss, "params": params, "hidden": "hidden*.kernel"},
        **{"steps": steps, "optimizer": optimizer, "batches": batches},
        "batch": jax.tree.map(lambda stack: stack[0], batches),
    }


def main() -> None:
    """Prints test accuracy, as the mean and the sample deviation over the seeds."""
    loop, methods = programs()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=pathlib.Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--model", choices=MODELS, default="lenet")
    parser.add_argument("--methods", nargs="+", choices=methods, default=list(methods))
    parser.add_argument("--levels", type=float, nargs="+", default=[0.98])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--rescale", action="store_true", help="for the methods that are no recipes"
    )
    options = parser.parse_args()
    (x, y), (x_test, y_test) = read(options.data, "train"), read(options.data, "t10k")
    x, x_test = ((images - x.mean()) / x.std() for images in (x, x_test))

    for method in options.methods:
        for level in options.levels[:1] if method in WITHOUT_LEVEL else options.levels:
            scores = []
            for seed in range(options.seeds):
                names = setting(options.model, seed, x, y)
                names |= {"level": level, "rescale": options.rescale}
                exec(loop + methods[method], names)
                trained = names["trained"]
                names.clear()  # its functions hold it, and with it the gigabyte of batches
                scores.append(100 * np.mean(forward(trained, x_test).argmax(-1) == y_test))
            hidden = [layer["kernel"].ravel() for name, layer in trained.items() if name != "head"]
            print(
                f"{method:38} hidden zeros {np.mean(np.concatenate(hidden) == 0):6.1%}  "
                f"accuracy {np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}",
                flush=True,
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # the seeds share their compiled programs
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        main()
