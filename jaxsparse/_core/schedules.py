"""Levels that change with the step, and the steps on which masks change."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core import options as _options
from jaxsparse._core.options import OptionError

Scalar = float | jax.Array
ScheduleSpec = Scalar | Sequence[float] | Mapping[str, Any] | Callable[[Any], Any]
UpdateSpec = Mapping[str, Any] | Callable[[jax.Array], Any]


class Schedule(NamedTuple):
    """A fraction, as a function of the step and of the number of earlier mask updates.

    A written constant stays a Python float, so that counts never pass through float32.
    """

    at: Callable[[jax.Array, jax.Array], Scalar]
    constant: Scalar | None = None
    peak: float | None = None  # the highest level, where the user wrote it
    end: int | None = None  # a step that must update


def _of_step(curve: Callable[[jax.Array], Any], **known: Any) -> Schedule:
    def at(step: jax.Array, _: jax.Array) -> jax.Array:
        return jnp.clip(jnp.nan_to_num(jnp.asarray(curve(step), jnp.float32)), 0, 1)

    return Schedule(at, **known)


def _constant(value: float) -> Schedule:
    return Schedule(lambda step, index: value, constant=value, peak=value)


def _linear(init: float, slope: float) -> Schedule:
    return _of_step(lambda t: init + t * slope)


def _exp(init: float, gamma: float, final: float = 1.0) -> Schedule:
    return _of_step(lambda t: final + (init - final) * jnp.exp(t * gamma))


def _power(init: float, beta: float) -> Schedule:
    return _of_step(lambda t: init * beta ** t.astype(jnp.float32))


def _cosine(init: float, half_period: float, minimum: float = 0.0) -> Schedule:
    if half_period <= 0:
        raise OptionError("half_period", f"got {half_period}, but this must be above 0.")
    swing = (init - minimum) / 2
    return _of_step(
        lambda t: minimum + swing * (1 + jnp.cos(jnp.pi * t / half_period)), peak=max(init, minimum)
    )


def _cycling(values: list[float]) -> Schedule:
    return Schedule(lambda _, i: jnp.array(values, jnp.float32)[i % len(values)], peak=max(values))


def _cubic(final: float, end: int, init: float = 0.0, begin: int = 0) -> Schedule:
    if end <= begin:
        raise OptionError("end", f"got {end}, but this must be after begin ({begin}).")
    return _of_step(
        lambda t: final + (init - final) * jnp.clip((end - t) / (end - begin), 0, 1) ** 3,
        peak=max(init, final),
        end=end,
    )


SCHEDULES: dict[str, Callable[..., Schedule]] = {
    "constant": _constant,
    "linear": _linear,
    "exp": _exp,
    "power": _power,
    "cosine": _cosine,
    "cycling": _cycling,
    "cubic": _cubic,
}


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def _read(key: str, value: Any) -> Any:
    if key == "values":
        return _fractions(key, value)
    if key in ("begin", "end"):
        return _options.integer(key, value, 0)
    is_level = key in ("value", "init", "final", "minimum")
    return _options.fraction(key, value) if is_level else _options.number(key, value)


def _fractions(key: str, values: Any) -> list[float]:
    if not _is_list(values) or not len(values):
        raise OptionError(key, f"got {values!r}. Give a list of fractions, such as [0.5, 0.9].")
    return [_options.fraction(f"{key}[{i}]", value) for i, value in enumerate(values)]


def parse_schedule(key: str, spec: Any) -> Schedule:
    """The schedule that the option `key` describes."""
    if _options.is_mapping(spec):
        with _options.within(key):
            options = _options.table(spec)
            if "type" not in options:
                raise OptionError(
                    "type",
                    f"is missing. A dict is a schedule, of a type from: {', '.join(SCHEDULES)}. "
                    "For a level for each layer, give sparsify a list of rules such as "
                    "{'param_filter': 'head.kernel', 'sparsity': 0.5}.",
                )
            make = SCHEDULES[_options.choice("type", options.pop("type"), SCHEDULES)]
            return _options.call(make, options, _read)
    if callable(spec):
        return _of_step(spec)
    if _is_list(spec):
        return _cycling(_fractions(key, spec))
    if isinstance(spec, jax.Array):  # from `vmap` or `inject_hyperparams`
        if not isinstance(spec, jax.core.Tracer):
            _options.fraction(key, spec.item())
        return _of_step(lambda _: spec, constant=spec)
    return _constant(_options.fraction(key, spec))


class Updates(NamedTuple):
    """The steps on which a mask is recomputed."""

    due: Callable[[Any], Any]
    steps: Sequence[int] | None = None  # in order, unless the user gave a function

    def including(self, step: int | None) -> "Updates":
        """These steps and one more."""
        return self if step is None else Updates(lambda t: self.due(t) | (t == step), self.steps)


def parse_updates(spec: Any) -> Updates:
    """The update steps that the option `update` describes. None means every step."""
    if callable(spec):
        return Updates(lambda step: jnp.asarray(spec(jnp.asarray(step)), bool))
    if spec is not None and not (_options.is_mapping(spec) and len(spec)):
        raise OptionError(
            "update",
            f"got {spec!r}. Write {{'freq': 100}}, {{'steps': [0, 100]}}, or a "
            "function of the step.",
        )
    with _options.within("update"):
        options = {k: v for k, v in _options.table(spec or {}).items() if v is not None}
        _options.check_keys(options, ["freq", "start", "stop", "steps"])
        return _listed_steps(options) if "steps" in options else _regular_steps(options)


def _listed_steps(options: dict[str, Any]) -> Updates:
    given = options["steps"] if _is_list(options["steps"]) else [options["steps"]]
    if len(options) > 1 or not len(given):
        raise OptionError(
            "steps", f"got {options!r}. List at least one step, without freq, start or stop."
        )
    steps = sorted({_options.integer("steps", step, 0) for step in given})
    return Updates(lambda step: jnp.any(step == jnp.array(steps)), steps)


def _regular_steps(options: dict[str, Any]) -> Updates:
    freq = _options.integer("freq", options.get("freq", 1), 1)
    start = _options.integer("start", options.get("start", 0), 0)
    stop = _options.integer("stop", options.get("stop", np.iinfo(np.int32).max), start + 1)
    return Updates(
        lambda step: (start <= step) & (step < stop) & ((step - start) % freq == 0),
        range(start, stop, freq),
    )
