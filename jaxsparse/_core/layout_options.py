"""The options `layout`, `axis` and `stacked_axes`, and the layouts that follow from them."""

import collections
import fnmatch
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from jaxsparse._core import options
from jaxsparse._core.default_filter import left_out_on_purpose, weight_matrices
from jaxsparse._core.layout_guess import SIDES, STACK, WINDOW, Evidence
from jaxsparse._core.layouts import LETTERS, Layout, Shape
from jaxsparse._core.options import OptionError
from jaxsparse._core.trees import Arrays, listing, normalise

LayoutSpec = str | Mapping[str, str] | None


class ProgramLayouts(dict[str, str]):
    """The result of `layouts`: a dict that is known to list all of a model's weights."""

    # The exceptions: weights that go into `shard_map` or a kernel.
    out_of_sight: frozenset[str] = frozenset()


class LayoutOptions(NamedTuple):
    """The user's word on layouts. Names and biases speak for the weights that it leaves out."""

    layout: str | dict[str, str] | None = None
    axis: int | None = None
    stacked_axes: int | None = None

    def default_names(self, weights: Arrays) -> list[str]:
        """What the default filter takes."""
        if not isinstance(self.layout, dict):
            return weight_matrices(weights)
        names = (self.layout.keys() & weights.keys()) - left_out_on_purpose(weights)
        by_name = set(weight_matrices(weights))
        if isinstance(self.layout, ProgramLayouts):
            by_name &= self.layout.out_of_sight
        names |= by_name
        # A table that is multiplied by one-hot vectors is still a table.
        names -= {name for name in names if name.rpartition(".")[2] == "embedding"}
        return sorted(name for name in names if "e" not in (self._given(name) or ""))

    def resolve(self, names: Iterable[str], weights: Arrays) -> dict[str, Layout]:
        """The layout of each of the named weights."""
        evidence, layouts = Evidence(weights), {}
        for name in names:
            shape, letters = weights[name].shape, self._given(name)
            if letters is None or (len(shape) < 2 and len(letters) > 1):  # a glob took a bias too
                layouts[name] = self._guess(evidence, name)
            elif len(letters) == len(shape):
                layouts[name] = Layout(letters, shape)
            else:
                raise OptionError(
                    "layout",
                    f"{letters!r} has {len(letters)} letters, but {name!r} has shape {shape}. "
                    "Give one letter for each axis, with {glob: letters} for several kinds.",
                )
        return layouts

    def check(self, layouts: Mapping[str, Layout], weights: Arrays) -> None:
        """Refuses options that the parameters show to be mistaken."""
        if isinstance(self.layout, dict) and not isinstance(self.layout, ProgramLayouts):
            for glob in self.layout:
                if weights and glob not in weights and not fnmatch.filter(weights, glob):
                    raise OptionError(
                        "layout",
                        f"{glob!r} matches no parameter. A glob must match a whole name, such as "
                        f"{listing(layouts)}.",
                    )
        guessed = {name: layout for name, layout in layouts.items() if self._given(name) is None}
        if self.stacked_axes and guessed:
            _check_stacks(self.stacked_axes, guessed)

    def stored(self, names: Iterable[str], weights: Arrays) -> dict[str, Any]:
        """The options from which a state can make the same layouts again.

        It names only the layouts that differ from the guess, so a checkpoint still opens when
        its config gains a `layout` that confirms the guess.
        """
        corrections = {}
        if self.layout is not None:
            evidence = Evidence(weights)
            for name, layout in self.resolve(names, weights).items():
                guess = evidence.guess(name, None, self.stacked_axes)
                if self._given(name) and (self.axis is not None or layout.letters != guess.letters):
                    corrections[name] = layout.letters
        return self._replace(layout=corrections or None)._asdict()

    @classmethod
    def restored(cls, settings: Mapping[str, Any]) -> "LayoutOptions":
        """The inverse of `stored`."""
        return cls(*map(settings.get, cls._fields))

    def _given(self, name: str) -> str | None:
        if not isinstance(self.layout, dict):
            return self.layout
        if name in self.layout or isinstance(self.layout, ProgramLayouts):
            return self.layout.get(name)
        matching = (self.layout[glob] for glob in self.layout if fnmatch.fnmatchcase(name, glob))
        return next(matching, None)

    def _guess(self, evidence: Evidence, name: str) -> Layout:
        shape = evidence.shapes[name] or (1,)
        if self.axis is not None and not -len(shape) <= self.axis < len(shape):
            raise OptionError(
                "axis",
                f"{self.axis} is out of range for {name!r}, of shape {shape}. "
                f"Give an axis from {-len(shape)} to {len(shape) - 1}, or narrow the filter.",
            )
        return evidence.guess(name, self.axis, self.stacked_axes)


def parse_layout(layout: Any = None, axis: Any = None, stacked_axes: Any = None) -> LayoutOptions:
    """Reads the three options."""
    axis = options.optional_integer("axis", axis)
    stacked_axes = options.optional_integer("stacked_axes", stacked_axes, 0)
    if options.is_mapping(layout):
        if not isinstance(layout, ProgramLayouts):
            layout = {normalise(str(glob)): _letters(each) for glob, each in layout.items()}
    elif layout is not None:
        layout = _letters(layout)
        if (axis, stacked_axes) != (None, None):
            raise OptionError(
                "layout", f"{layout!r} names every axis. Leave axis and stacked_axes out."
            )
    return LayoutOptions(layout, axis, stacked_axes)


def _letters(text: Any) -> str:
    letters = text.lower() if isinstance(text, str) else ""
    if not set(letters) <= set(LETTERS) or not set(letters) & set("ioe"):
        legend = ", ".join(f"{letter} ({role})" for letter, role in LETTERS.items())
        raise OptionError(
            "layout",
            f"got {text!r}. Give one letter for each axis, such as 'io', from: {legend}. "
            "Or give {glob: letters}, or jaxsparse.layouts(function, params, *args).",
        )
    return letters


def _check_stacks(stacked_axes: int, layouts: Mapping[str, Layout]) -> None:
    if all(layout.stacked < stacked_axes for layout in layouts.values()):
        raise OptionError(
            "stacked_axes",
            f"{stacked_axes} leaves no weight matrix in {listing(layouts)}. "
            "Give fewer, or leave it out.",
        )
    # The layers of one scanned module have the same depth, along the axis that stacks them.
    modules: dict[tuple[str, ...], dict[str, Shape]] = collections.defaultdict(dict)
    for name, layout in layouts.items():
        if layout.stacked:
            modules[tuple(name.split(".")[:-2])][name] = layout.shape
    for shapes in modules.values():
        first, second = ({shape[axis] for shape in shapes.values()} for axis in (0, 1))
        if len(first) > 1 and len(second) == 1:
            raise OptionError(
                "stacked_axes",
                f"says that the first axis stacks layers, but {listing(shapes)} differ in it and "
                f"agree in the second. {_fixes('iso')}",
            )


def _fixes(*examples: str) -> str:
    return (
        "Read the layouts from the model, with layout=jaxsparse.layouts(function, params, *args), "
        f"or write them out, such as layout={' or '.join(map(repr, examples))} (i input, o output, "
        "s stack of layers, w window), or {glob: letters} where they differ."
    )


def require_clear(layouts: Mapping[str, Layout], needs: Collection[str]) -> None:
    """Refuses to go on where the result `needs` something that the evidence left in doubt."""
    for doubt in (STACK, SIDES, WINDOW):
        names = [name for name, layout in layouts.items() if doubt in layout.doubts]
        if doubt in needs and names:
            layout = layouts[names[0]]
            extra = len(layout.shape) - 2
            examples = ["s" * extra + "io", "w" * extra + "io", "oi" + "w" * extra]
            raise OptionError(
                "layout",
                f"is not given, and names and biases do not show {doubt} in {listing(names)} "
                f"(the first has shape {layout.shape}, and the guess is "
                f"{layout.letters!r}). {_fixes(*dict.fromkeys(examples))}",
            )
