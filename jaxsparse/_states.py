"""The path under which a pickled optimizer state of format 1 names its classes."""

from typing import Any

import optax

from jaxsparse._stages import sparsity_state
from jaxsparse._stages.compact_state import CompactState
from jaxsparse._stages.compression import CompressionState
from jaxsparse._stages.selective_grad import SelectiveGradState
from jaxsparse._stages.stored import Settings, read_settings, write_settings

__all__ = ["CompactState", "CompressionState", "SelectiveGradState", "SparsityState"]


class SparsityState:
    """Unpickles to today's state, whose settings carry the traits of its algorithms."""

    def __new__(cls, settings: Settings, *fields: Any) -> Any:
        stored, node = read_settings(settings), optax.MaskedNode
        if any(rule["algorithm"] not in ("static", "dense") for rule in stored["rules"]):
            node = sparsity_state.ChangesMasks
        if any(rule.get("ranks_gradients") for rule in stored["rules"]):
            node = sparsity_state.ReadsGradients
        return sparsity_state.SparsityState(write_settings(stored, node), *fields)
