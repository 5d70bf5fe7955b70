"""The path under which a pickled optimizer state of format 1 names its classes."""

from jaxsparse._stages.compact_state import CompactState
from jaxsparse._stages.compression import CompressionState
from jaxsparse._stages.selective_grad import SelectiveGradState
from jaxsparse._stages.sparsity_state import SparsityState

__all__ = ["CompactState", "CompressionState", "SelectiveGradState", "SparsityState"]
