"""Reading what users wrote, with errors that name the key, the value and the fix."""

import contextlib
import difflib
import inspect
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import numpy as np


class OptionError(ValueError):
    """A bad value at `key`, a dotted path into the user's options."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key, self.problem = key, problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}" if self.key else self.problem


@contextlib.contextmanager
def within(parent: str, separator: str = ".") -> Iterator[None]:
    """Puts `parent` in front of the key of any `OptionError` raised inside."""
    try:
        yield
    except OptionError as error:
        joint = "" if error.key.startswith("[") else separator
        raise OptionError(joint.join(filter(None, [parent, error.key])), error.problem) from None


def is_mapping(value: Any) -> bool:
    """Unlike a test for `Mapping`, this also accepts `ml_collections.ConfigDict`."""
    return hasattr(value, "items")


def table(value: Any) -> dict[str, Any]:
    """A mapping's entries under lower-case keys."""
    if not is_mapping(value):
        raise OptionError("", f"got {value!r}, but this must be a mapping of options.")
    entries: dict[str, Any] = {}
    for key, entry in value.items():
        if str(key).lower() in entries:
            raise OptionError(repr(key), "is given twice (names ignore case). Remove one.")
        entries[str(key).lower()] = entry
    return entries


def _hint(word: Any, known: Collection[str]) -> str:
    close = difflib.get_close_matches(str(word).lower(), known, n=1)
    return (f"Did you mean {close[0]!r}? " if close else "") + f"Choose from: {', '.join(known)}."


def check_keys(given: Collection[str], known: Collection[str]) -> None:
    """Refuses a key that is not `known`."""
    for key in given:
        if key not in known:
            raise OptionError(repr(key)[1:-1], f"unknown option. {_hint(key, known)}")


def call(
    function: Callable[..., Any],
    options: dict[str, Any],
    read: Callable[[str, Any], Any] = lambda key, value: value,
) -> Any:
    """`function(**options)`, refusing unknown and missing keys. Values pass through `read`."""
    known = inspect.signature(function).parameters
    check_keys(options, known)
    needed = [key for key, parameter in known.items() if parameter.default is parameter.empty]
    for key in needed:
        if options.get(key) is None:
            raise OptionError(key, f"is missing. Give {' and '.join(needed)}.")
    return function(**{key: read(key, value) for key, value in options.items()})


def choice(key: str, value: Any, known: Collection[str]) -> str:
    """One of the `known` names, in any letter case."""
    if not isinstance(value, str) or value.lower() not in known:
        raise OptionError(key, f"unknown value {value!r}. {_hint(value, known)}")
    return value.lower()


def number(key: str, value: Any, minimum: float = -math.inf) -> float:
    """A finite number. Text counts, since YAML 1.1 readers leave `1e-3` as text."""
    if isinstance(value, jax.core.Tracer):
        raise OptionError(
            key,
            "is traced, but must be a plain number. Under inject_hyperparams, "
            "list it in static_args.",
        )
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        result = math.nan
    if not math.isfinite(result):
        hint = " YAML spells None as null." if str(value).lower() == "none" else ""
        raise OptionError(key, f"got {value!r}, but this must be a finite number.{hint}")
    if result < minimum:
        raise OptionError(key, f"got {value!r}, but this must be at least {minimum}.")
    return result


def integer(key: str, value: Any, minimum: float = -math.inf) -> int:
    """A whole number that fits the 32 bits of a step counter."""
    result = number(key, value, minimum)
    if not result.is_integer() or result > np.iinfo(np.int32).max:
        raise OptionError(key, f"got {value!r}, but this must be a whole number below 2**31.")
    return int(result)


def optional_integer(key: str, value: Any, minimum: float = -math.inf) -> int | None:
    """As `integer`, or None."""
    return None if value is None else integer(key, value, minimum)


def fraction(key: str, value: Any) -> float:
    """A number in [0, 1]."""
    result = number(key, value)
    if not 0 <= result <= 1:
        fix = f"For {result:g}%, write {result / 100:g}." if 1 < result <= 100 else "Try 0.9."
        raise OptionError(key, f"got {value!r}, but this is a fraction in [0, 1]. {fix}")
    return result
