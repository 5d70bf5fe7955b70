"""Sparse training for JAX, as pure Optax transformations."""

from jaxsparse._algorithms import dynamic, gmp, rigl, set, static, ste
from jaxsparse._compact import compact
from jaxsparse._compress import compress
from jaxsparse._config import from_config
from jaxsparse._enforce import apply_masks, apply_updates, enforce
from jaxsparse._files import load, save
from jaxsparse._filters import default_filter
from jaxsparse._inference import run_sparse, to_sparse
from jaxsparse._metrics import masks, metrics
from jaxsparse._plot import plot_masks
from jaxsparse._prune import prune
from jaxsparse._report import report
from jaxsparse._rule import Layer
from jaxsparse._select import topk_mask
from jaxsparse._selective import selective_grad
from jaxsparse._sparsify import sparsify
from jaxsparse._sparsity import group

__all__ = [
    "Layer",
    "apply_masks",
    "apply_updates",
    "compact",
    "compress",
    "default_filter",
    "dynamic",
    "enforce",
    "from_config",
    "gmp",
    "group",
    "load",
    "masks",
    "metrics",
    "plot_masks",
    "prune",
    "report",
    "rigl",
    "run_sparse",
    "save",
    "selective_grad",
    "set",
    "sparsify",
    "static",
    "ste",
    "to_sparse",
    "topk_mask",
]
