"""A weight's layout from names and sibling biases, and what that evidence leaves open."""

import collections
import math
import re

from jaxsparse._core.default_filter import default_filter
from jaxsparse._core.layouts import Layout, Shape
from jaxsparse._core.options import OptionError
from jaxsparse._core.trees import Arrays

# The doubts, each with the words for it in an error.
SIDES = "which axes are the inputs and the outputs"
STACK = "which axes stack independent layers"
WINDOW = "whether the other axes are a convolution's window or further inputs"

_OUTPUTS_FIRST = re.compile(r"weight(_.*)?|.*_weight")  # PyTorch and Equinox
_INPUTS_FIRST = re.compile(r"(.*_)?kernel|w|embeddings?")  # Flax, Keras and Haiku
_CONVOLUTION = re.compile(r"conv(olution|\d_?d)?_?(transpose)?_?\d*")
_TRANSPOSED = re.compile(r"transpose|deconv|conv_?t(?![a-z])|upconv|upsampl")
_PROJECTIONS = ("query", "key", "value")


class Evidence:
    """What the names and shapes of a whole tree show."""

    def __init__(self, weights: Arrays) -> None:
        self.weights = weights
        self.shapes = {name: weight.shape for name, weight in weights.items()}
        self.members = collections.defaultdict(list)  # the leaves of each layer
        self.kernels: dict[str, dict[str, Shape]] = collections.defaultdict(dict)  # by module
        for name, shape in self.shapes.items():
            scope, _, leaf = name.rpartition(".")
            self.members[scope].append(name)
            if leaf == "kernel":
                module, _, layer = scope.rpartition(".")
                self.kernels[module][layer] = shape
        # For each naming convention, the orders that the biases of its matrices show.
        self.habits = collections.defaultdict(set)
        for name, shape in self.shapes.items():
            if len(shape) == 2 and (shown := _sides_shown(shape, self.bias(name))):
                self.habits[_convention(name)].add(shown)

    def bias(self, name: str) -> Shape | None:
        """The shape of the bias that goes with a weight."""
        scope, dot, leaf = name.rpartition(".")
        renamed = re.sub("weights?|kernel", "bias", leaf), re.sub("^[wW]", "b", leaf)
        for other in (*renamed, "bias", "b"):
            if other != leaf and scope + dot + other in self.shapes:
                return self.shapes[scope + dot + other]
        if leaf.isdigit() and len(self.members[scope]) == 2:  # a pair (weight, bias)
            shape = next(self.shapes[other] for other in self.members[scope] if other != name)
            return shape if len(shape) < len(self.shapes[name]) else None
        return None

    def guess(self, name: str, axis: int | None, stacked_axes: int | None) -> Layout:
        """The likeliest layout, given the user's `axis` and `stacked_axes`."""
        shape, bias = self.shapes[name] or (1,), self.bias(name)
        rank, outputs_first = len(shape), _convention(name) == "oi"
        is_matrix = default_filter(name, self.weights[name]) or _convention(name) is not None
        role, is_attention = self._attention(name)
        heads = 2 if role == "split" else 1
        readings = _readings(shape, bias, outputs_first, heads)
        stacked, outputs = readings[0] if readings else (max(rank - 3, 0) * bool(role), heads)
        is_sure = len(readings) == 1 or is_attention or rank < 3
        is_sure |= not readings and self._is_convolution(name)
        if stacked_axes is not None and not (is_sure and readings and stacked == 0):
            # One rule may cover a scanned stack and plain layers beside it.
            stacked, is_sure = min(stacked_axes, max(rank - (2 if is_matrix else 1), 0)), True

        stack, core = "s" * stacked, shape[stacked:]
        doubts = [] if is_sure else [STACK] + [SIDES] * (axis is None)
        if len(core) == 1:
            letters = stack + "o"
        elif len(core) == outputs + 1 > 2 and (axis is None or axis % rank == stacked):
            letters = stack + "i" + "o" * outputs
        elif len(core) == 3 and role == "join" and axis is None:
            letters = stack + "iio"
        else:
            letters = _letters(name, shape, stacked, axis, outputs_first)
            letters = _by_bias(letters, shape, bias, axis)
            if axis is None and not self._sides_are_clear(name, core, bias and bias[stacked:]):
                doubts.append(SIDES)
            is_window = outputs_first or self._is_convolution(name)
            if len(core) > 2 and (axis, stacked_axes) == (None, None) and not is_window:
                doubts.append(WINDOW)
        return Layout(letters, shape, tuple(doubts) if is_matrix else ())

    def _sides_are_clear(self, name: str, core: Shape, bias: Shape | None) -> bool:
        convention = _convention(name)
        if len(core) > 2:
            sides = core[:2] if convention == "oi" else core[-2:]
            if shown := _sides_shown(sides, bias and (math.prod(bias),)):
                return shown == (convention or "io")
            return convention is not None and not _TRANSPOSED.search(_layer(name))
        if shown := _sides_shown(core, bias):
            return shown == (convention or "io")
        if convention is None:
            return self.habits[None] == {"io"}
        return self.habits[convention] <= {convention}

    def _attention(self, name: str) -> tuple[str | None, bool]:
        """Whether a kernel splits its outputs into heads or joins them, and whether that is sure.

        A projection `(*stack, in, heads, size)` and a sibling `(*stack, heads, size, in)` show it.
        """
        scope, _, leaf = name.rpartition(".")
        module, _, layer = scope.rpartition(".")
        kernels = self.kernels[module] if leaf == "kernel" else {}
        query = kernels.get("query", ())
        others = {other: shape for other, shape in kernels.items() if other not in _PROJECTIONS}
        joins = [other for other in others if others[other][:-1] == (*query[:-3], *query[-2:])]
        joins = joins if len(query) > 2 else []
        if layer in _PROJECTIONS and kernels and (joins or "out" not in others):
            return "split", bool(joins)
        return ("join", True) if layer in joins else (None, False)

    def _is_convolution(self, name: str) -> bool:
        """Whether the layer's own name and its window agree that it is one convolution."""
        shape, outputs_first = self.shapes[name], _convention(name) == "oi"
        window = shape[2:] if outputs_first else shape[:-2]
        if not window or math.prod(window) == 1:
            return bool(window)
        if len(window) == 1:
            return bool(_CONVOLUTION.fullmatch(_layer(name)))
        if len(window) > 2 and not re.search("3_?d", _layer(name)):  # or a stack of them
            return False
        is_square = len(set(window)) == 1
        return is_square and ("conv" in _layer(name) or (outputs_first and window[0] <= 7))


def _layer(name: str) -> str:
    """The name of the layer that holds a weight."""
    return name.lower().split(".")[-2:][0]


def _convention(name: str) -> str | None:
    leaf = name.rpartition(".")[2]
    if _OUTPUTS_FIRST.fullmatch(leaf):
        return "oi"
    return "io" if _INPUTS_FIRST.fullmatch(leaf) else None


def _sides_shown(sides: Shape, bias: Shape | None) -> str | None:
    """The order of a matrix's two axes, where its bias fits just one of them."""
    if sides[0] == sides[1]:
        return None
    return {sides[:1]: "oi", sides[1:]: "io"}.get(bias or ())


def _readings(
    shape: Shape, bias: Shape | None, outputs_first: bool, likely_outputs: int
) -> list[tuple[int, int]]:
    """Each (stacked axes, output axes) under which a bias fits its weight, the likeliest first."""
    if bias is None:
        return []
    for stack in range(len(shape) - 1) if outputs_first else ():
        # Equinox gives a convolution's bias trailing ones.
        if bias[: stack + 1] == shape[: stack + 1] and math.prod(bias[stack + 1 :]) == 1:
            return [(stack, 1)]
    fits = []
    for outputs in (1,) if outputs_first else dict.fromkeys([likely_outputs, 1, 2, 3]):
        stack = len(bias) - outputs
        if 0 <= stack < len(shape) - outputs and bias == shape[:stack] + shape[-outputs:]:
            fits.append((stack, outputs))
    is_transposed = not fits and len(bias) == 1 and bias[0] in shape
    return [(0, 1)] if is_transposed else fits


def _letters(name: str, shape: Shape, stacked: int, axis: int | None, outputs_first: bool) -> str:
    """One input axis and one output axis beside it. What is left is a window."""
    last = len(shape) - 1
    inputs = stacked + 1 if outputs_first else last - 1
    if axis is not None:
        inputs = axis % len(shape)
    if inputs < stacked:
        raise OptionError(
            "axis",
            f"{axis} is the axis that stacks the layers of {name!r}, of shape {shape}. "
            "Count from the end (such as -2), or give stacked_axes=0.",
        )
    if outputs_first:
        outputs = stacked + 1 if inputs == stacked else stacked
    else:
        outputs = last - 1 if inputs == last else last
    roles = {inputs: "i", outputs: "o"}
    return "s" * stacked + "".join(roles.get(axis, "w") for axis in range(stacked, len(shape)))


def _by_bias(letters: str, shape: Shape, bias: Shape | None, axis: int | None) -> str:
    """`letters`, with the outputs moved to the one axis that the bias fits, if `axis` is given."""
    if axis is None or bias is None or "s" in letters:
        return letters
    fits = [k for k, letter in enumerate(letters) if letter != "i" and shape[k] == math.prod(bias)]
    if len(fits) != 1:
        return letters
    letters = letters.replace("o", "w")
    return letters[: fits[0]] + "o" + letters[fits[0] + 1 :]
