"""Sparse training for JAX, as pure Optax transformations."""

from jaxsparse._algorithms import dynamic, gmp, rigl, set, static, ste
from jaxsparse._compact import compact
from jaxsparse._compress import compress
from jaxsparse._config import from_config
from jaxsparse._enforce import apply_masks, apply_updates, enforce
from jaxsparse._filters import default_filter
from jaxsparse._metrics import masks, metrics
from jaxsparse._prune import prune
from jaxsparse._rule import Layer
from jaxsparse._select import topk_mask
from jaxsparse._selective import selective_grad
from jaxsparse._sparsify import sparsify
from jaxsparse._sparsity import group
