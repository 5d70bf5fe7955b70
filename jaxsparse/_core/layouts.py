"""Which axes of a weight are its inputs, its outputs and its stack of layers."""

import math
import warnings
from collections.abc import Mapping
from typing import NamedTuple

from jaxsparse._core.filters import default_filter
from jaxsparse._core.options import OptionError
from jaxsparse._core.trees import Arrays, listing

Shape = tuple[int, ...]

_USUAL_WINDOWS = [(1, 1), (3, 3), (5, 5), (7, 7)]


class Layout(NamedTuple):
    """A view of a weight that has one input axis and one output axis.

    The view merges the two axes (heads, head size) of an attention kernel. A vector's input
    axis is also its output axis.
    """

    view: Shape
    inputs: int
    outputs: int
    stacked: int
    ambiguous: bool = False  # nothing shows whether the leading axes are a stack
    contradicted: bool = False  # called `weight`, but its bias shows (in, out)


def layout_of(
    name: str, weights: Arrays, axis: int | None = None, stacked_axes: int | None = None
) -> Layout:
    """The layout of `weights[name]`, from its name, its sibling bias and the user's options."""
    shape = weights[name].shape or (1,)
    rank = len(shape)
    if axis is not None and not -rank <= axis < rank:
        raise OptionError(
            "axis",
            f"{axis} is out of range for {name!r}, of shape {shape}. "
            f"Give an axis from {-rank} to {rank - 1}, or narrow the filter.",
        )
    *scope, leaf = name.split(".")
    siblings = (weights.get(".".join([*scope, other])) for other in ("bias", "b") if other != leaf)
    bias = next((sibling.shape for sibling in siblings if sibling is not None), None)
    role = _attention_role(scope, weights) if leaf == "kernel" else None
    outputs_first = leaf == "weight" and axis is None

    stacked, outputs = _shown_by(bias, shape, leaf == "weight", 2 if role == "split" else 1)
    if stacked_axes is not None and stacked != 0:
        # One rule may cover a scanned stack and plain layers beside it.
        core = 2 if default_filter(name, weights[name]) else 1
        stacked = min(stacked_axes, max(rank - core, 0))
    elif stacked is None and role:
        stacked = max(rank - 3, 0)
    window = shape[2:] if outputs_first else shape[:-2]
    convolution = (rank < 5 and "conv" in name.lower()) or window in _USUAL_WINDOWS
    ambiguous = stacked is None and rank > 2 and not convolution
    stacked = stacked or 0

    if rank - stacked == outputs + 1 > 2 and (axis is None or axis % rank == stacked):
        view = (*shape[: stacked + 1], math.prod(shape[stacked + 1 :]))
        return Layout(view, stacked, stacked + 1, stacked)
    if rank - stacked == 3 and role == "join" and axis is None:
        view = (*shape[:-3], shape[-3] * shape[-2], shape[-1])
        return Layout(view, stacked, stacked + 1, stacked)
    if rank - stacked == 1:
        return Layout(shape, stacked, stacked, stacked)
    inputs = axis % rank if axis is not None else stacked + 1 if outputs_first else rank - 2
    if inputs < stacked:
        raise OptionError(
            "axis",
            f"{axis} is the axis that stacks the layers of {name!r}, of shape {shape}. "
            "Count from the end (such as -2), or give stacked_axes=0.",
        )
    first = inputs != stacked if leaf == "weight" else inputs == rank - 1
    contradicted = outputs_first and rank == 2 and bias == shape[1:] != shape[:1]
    return Layout(shape, inputs, stacked if first else rank - 1, stacked, ambiguous, contradicted)


def _attention_role(scope: list[str], weights: Arrays) -> str | None:
    """Whether a kernel splits its outputs into heads, or joins them, as in Flax's attention."""
    query, out = (
        weights.get(".".join([*scope[:-1], layer, "kernel"])) for layer in ("query", "out")
    )
    if query is not None and out is not None and out.shape[-3:-1] != query.shape[-2:]:
        return None  # plain Dense layers that have these names
    if scope[-1:] == ["out"]:
        return None if query is None else "join"
    return "split" if scope and scope[-1] in ("query", "key", "value") else None


def _shown_by(
    bias: Shape | None, shape: Shape, called_weight: bool, likely: int
) -> tuple[int | None, int]:
    """The numbers of stacked axes and of output axes that a weight shares with its bias."""
    if bias is None:
        return None, likely
    for stack in range(len(shape) - 1) if called_weight else ():
        # Equinox gives a convolution's bias trailing ones.
        if bias[: stack + 1] == shape[: stack + 1] and math.prod(bias[stack + 1 :]) == 1:
            return stack, 1
    for outputs in (1,) if called_weight else (likely, 1, 2, 3):
        stack = len(bias) - outputs
        if 0 <= stack < len(shape) - outputs and bias == shape[:stack] + shape[-outputs:]:
            return stack, outputs
    return None, likely


def check_layouts(layouts: Mapping[str, Layout], *, uses_axes: bool, ranks: bool) -> None:
    """Asks for `axis` or `stacked_axes` where a wrong guess would change the result."""
    if uses_axes and (swapped := [name for name, x in layouts.items() if x.contradicted]):
        raise OptionError(
            "axis",
            f"is not given, so {listing(swapped)} would count as (out, in), but the bias beside "
            "it shows (in, out), as in GPT-2. Give axis=0.",
        )
    # Without ranking, a stack matters only where it moves the axes: when outputs come first.
    unclear = [n for n, x in layouts.items() if x.ambiguous and (ranks or x.outputs < x.inputs)]
    if unclear:
        warnings.warn(
            f"Nothing shows whether the leading axes of {listing(unclear)} stack independent "
            "layers, so each is treated as one layer. Give stacked_axes=1 for scanned layers or "
            "experts, or stacked_axes=0 for a convolution.",
            stacklevel=2,
        )
