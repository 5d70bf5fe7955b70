"""Sparse training for JAX, as pure Optax transformations."""

from jaxsparse import models
from jaxsparse._core.default_filter import default_filter
from jaxsparse._masks.algorithm import Layer
from jaxsparse._numerics.topk import topk_mask
from jaxsparse._stages.algorithms import dynamic, gmp, rigl, set, static, ste
from jaxsparse._stages.compact import compact
from jaxsparse._stages.compression import compress
from jaxsparse._stages.group import group
from jaxsparse._stages.selective_grad import selective_grad
from jaxsparse._step.api import apply_masks, apply_updates, enforce
from jaxsparse._tools.config import from_config
from jaxsparse._tools.flops import flops
from jaxsparse._tools.huggingface import to_huggingface
from jaxsparse._tools.inference import run_sparse, to_sparse
from jaxsparse._tools.metrics import masks, metrics
from jaxsparse._tools.plot import plot_masks
from jaxsparse._tools.prune import prune
from jaxsparse._tools.quantize import quantize
from jaxsparse._tools.report import report
from jaxsparse._tools.rescale import rescale
from jaxsparse._tools.sparsify import sparsify
from jaxsparse._tools.weight_files import load, save
from jaxsparse._tracing.layouts import layouts
from jaxsparse._training.explain import products
from jaxsparse._training.gradient import value_and_grad

__all__ = [
    "Layer",
    "apply_masks",
    "apply_updates",
    "compact",
    "compress",
    "default_filter",
    "dynamic",
    "enforce",
    "flops",
    "from_config",
    "gmp",
    "group",
    "layouts",
    "load",
    "masks",
    "metrics",
    "models",
    "plot_masks",
    "products",
    "prune",
    "quantize",
    "report",
    "rescale",
    "rigl",
    "run_sparse",
    "save",
    "selective_grad",
    "set",
    "sparsify",
    "static",
    "ste",
    "to_huggingface",
    "to_sparse",
    "topk_mask",
    "value_and_grad",
]
