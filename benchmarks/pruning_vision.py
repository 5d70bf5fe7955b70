"""The error of ResNet-18's logits after `prune` and `quantize`.

    python -m benchmarks.pruning_vision magnitude:0.5 sparsegpt:0.5 admm:0.5 mxfp4

Runs are written as in `benchmarks.pruning`. It calibrates on 32 crops of scikit-learn's two sample
photographs, and measures on 16 crops of Matplotlib's, which shows something else.
"""

import sys

import huggingface_hub
import jax
import jax.numpy as jnp
import matplotlib.cbook
import numpy as np
import PIL.Image
import safetensors.numpy
import sklearn.datasets

from benchmarks import pruning


def resnet18(params: dict[str, jax.Array], images: jax.Array) -> jax.Array:
    """The logits of (batch, 3, height, width), on timm's weights."""

    def layer(convolution: str, norm: str, x: jax.Array, stride: int = 1) -> jax.Array:
        kernel = params[f"{convolution}.weight"]
        x = jax.lax.conv(
            jnp.pad(x, [(0, 0)] * 2 + [(kernel.shape[2] // 2,) * 2] * 2),
            kernel,
            (stride, stride),
            "VALID",
        )
        parts = ("running_mean", "running_var", "weight", "bias")
        mean, variance, gain, bias = (params[f"{norm}.{part}"][:, None, None] for part in parts)
        return (x - mean) * (gain * jax.lax.rsqrt(variance + 1e-5)) + bias

    x = jax.nn.relu(layer("conv1", "bn1", images, 2))
    padding = [(0, 0), (0, 0), (1, 1), (1, 1)]
    x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)
    for block in (f"layer{stage}.{index}" for stage in "1234" for index in "01"):
        stride = 2 if f"{block}.downsample.0.weight" in params else 1
        y = jax.nn.relu(layer(f"{block}.conv1", f"{block}.bn1", x, stride))
        y = layer(f"{block}.conv2", f"{block}.bn2", y)
        if stride == 2:
            x = layer(f"{block}.downsample.0", f"{block}.downsample.1", x, stride)
        x = jax.nn.relu(x + y)
    return x.mean((2, 3)) @ params["fc.weight"].T + params["fc.bias"]


def crops(photograph: np.ndarray, count: int) -> np.ndarray:
    """Random squares, resized to 224 and normalised."""
    random, result = np.random.default_rng(0), []
    for size in random.integers(100, min(photograph.shape[:2]), count):
        top, left = random.integers(np.subtract(photograph.shape[:2], size))
        square = PIL.Image.fromarray(photograph[top : top + size, left : left + size])
        result.append(np.asarray(square.resize((224, 224))) / 255)
    normalised = (np.array(result) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return normalised.transpose(0, 3, 1, 2).astype(np.float32)


def main() -> None:
    """Prints one line a run."""
    path = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    params = jax.tree.map(jnp.asarray, safetensors.numpy.load_file(path))
    photographs = sklearn.datasets.load_sample_images().images
    data = np.split(np.concatenate([crops(photograph, 16) for photograph in photographs]), 8)
    portrait = PIL.Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    test, forward = crops(np.asarray(portrait), 16), jax.jit(resnet18)
    expected = forward(params, test)
    for run in sys.argv[1:]:
        result, cost = pruning.timed(pruning.compressed, run, resnet18, params, data)
        error = (forward(result, test) - expected).var(axis=1).sum() / expected.var(axis=1).sum()
        print(f"{run:16} relative error {np.sqrt(error):5.3f}  {cost}", flush=True)


if __name__ == "__main__":
    main()
