"""`sparsify`: every spelling of a sparsity config, read into rules."""

import inspect
import os
from typing import Any

import optax

from jaxsparse._core import options as _options
from jaxsparse._core.filters import parse_filter
from jaxsparse._core.options import OptionError, within
from jaxsparse._core.schedules import SCHEDULES
from jaxsparse._masks.rule import Rule
from jaxsparse._stages.algorithms import ALGORITHMS
from jaxsparse._stages.sparsity import Sparsifier, sparsifier
from jaxsparse._tools.config_files import check_size
from jaxsparse._tools.old_cerebras import modernised

_SYNONYMS = {"schedule": "sparsity", "type": "algorithm"}
_OPTIONS = {name: list(inspect.signature(make).parameters) for name, make in ALGORITHMS.items()}
RULE_KEYS = sorted({"algorithm", "groups", *_SYNONYMS}.union(*_OPTIONS.values()))


def sparsify(spec: Any = (), **options: Any) -> Sparsifier:
    """Makes a model sparse. Put it first in an Optax chain.

    Args:
      spec: a level or a schedule; a config dict; a list of config dicts, where the first match
        wins; or a ready algorithm. None or an empty config, with no options, keeps the model
        dense.
      **options: config entries: `algorithm` (`"static"` by default, `"gmp"`, `"set"`, `"rigl"`
        or `"ste"`) and that function's options. They override those in `spec`.

    Options of every algorithm:
      param_filter: a glob over dotted names, a list of globs, or `(name, array) -> bool`.
        By default, `default_filter`.
      init_method: the first mask: `"random"`, `"topk"`, `"from_zeros"`, `"checkerboard"`, a
        `{name: mask}` dict, or a function from a `Layer` to scores or to a boolean mask.
        By default `"topk"` for `gmp` and `ste`, and otherwise `"random"`.
      seed: an integer or a PRNG key.
      pattern: `"unstructured"`, `"fan_in"` (as many weights for each output), `"N:M"`, `"RxC"`
        blocks (inputs by outputs), or `"channel"`.
      distribution: `"uniform"`, `"erk"` or `"global"`.
      layout: one letter for each axis of a weight, such as `"io"`; `{glob: letters}`; or the
        result of `layouts`. By default names and biases show it, and a doubt that matters is an
        error.
      axis: shorthand for `layout`: the input axis.
      stacked_axes: shorthand for `layout`: how many leading axes stack independent layers.

    Returns:
      An Optax transformation. Finish each step with `apply_updates`, or use `enforce`.

    Example:
      >>> import optax
      >>> tx = optax.chain(sparsify(0.9, algorithm="rigl", update={"freq": 100}), optax.adam(1e-3))
      >>> tx = sparsify([{"param_filter": "head.*", "sparsity": None}, {"sparsity": 0.9}])
    """
    options = options.pop("options", {}) | options  # as `optax.inject_hyperparams` passes them
    return sparsifier(rules_of(spec, options))


def rules_of(spec: Any, options: dict[str, Any]) -> list[Rule]:
    """The rules of `sparsify(spec, **options)`."""
    if isinstance(spec, tuple) and not spec and not options:
        raise OptionError("spec", "is missing. Give a level such as 0.9, or None for dense.")
    check_size([spec, options])
    overrides = _entries(options)
    if isinstance(spec, optax.GradientTransformation) and not isinstance(spec, Sparsifier):
        raise OptionError("spec", "is an optimizer. Write optax.chain(sparsify(0.9), optimizer).")
    is_text = isinstance(spec, os.PathLike | str)
    if is_text and str(spec).lower().endswith((".yaml", ".yml", ".json")):
        raise OptionError("spec", f"got the file {str(spec)!r}. Read it with from_config.")
    if isinstance(spec, str) and ":" in spec:
        raise OptionError("spec", f"got {spec!r}, which is no level. Write pattern={spec!r}.")
    if not _is_config(spec):
        if "sparsity" in overrides:
            raise OptionError("sparsity", f"is given twice, once as {spec!r}. Remove one.")
        spec = {"sparsity": spec}
    elif not len(spec):
        spec = {}
    if _options.is_mapping(spec) and "groups" not in (entries := _entries(spec)):
        spec, overrides = entries | overrides, {}  # a lone rule, to which the options belong
    rules = _rules(spec, {}, overrides)
    return rules if any(not rule.is_dense for rule in rules) else []


def _is_config(spec: Any) -> bool:
    """Tells a config from a bare level or schedule."""
    if _options.is_mapping(spec):
        return str(_options.table(spec).get("type")).lower() not in SCHEDULES
    if isinstance(spec, Sparsifier):
        return True
    return isinstance(spec, list | tuple) and (not spec or any(map(_is_config, spec)))


def _entries(config: Any) -> dict[str, Any]:
    """A config's entries under their main names, with those under `params` among them."""
    entries = _options.table(config)
    with within("params"):
        nested = _options.table(entries.pop("params", None) or {})
    if twice := entries.keys() & nested.keys():
        raise OptionError(min(twice), "is given a second time, under params. Remove one.")
    result: dict[str, Any] = {}
    for key, value in modernised(entries | nested).items():
        main = _SYNONYMS.get(key, key)
        if main in result:
            raise OptionError(key, f"gives {main} a second time, as {value!r}. Remove one.")
        result[main] = value
    _options.check_keys(result, RULE_KEYS)
    return result


def _is_dense(entries: dict[str, Any]) -> bool:
    """Beside an algorithm or its options, None is a level that was forgotten or is implied."""
    return entries.get("sparsity", 0) is None and entries.keys() <= {"sparsity", "param_filter"}


def _rules(spec: Any, defaults: dict[str, Any], overrides: dict[str, Any]) -> list[Rule]:
    if isinstance(spec, Sparsifier):
        if overrides:
            raise OptionError(
                next(iter(overrides)), "cannot change a ready algorithm. Give it to that algorithm."
            )
        return list(spec.rules)
    if isinstance(spec, list | tuple):
        rules = []
        for i, entry in enumerate(spec):
            with within(f"[{i}]"):
                rules += _rules(entry, defaults, overrides)
        return rules
    own = _entries(spec)
    config = defaults | own
    if "groups" in config:
        with within("groups"):
            if not (groups := config.pop("groups")):
                raise OptionError("", f"got {groups!r}. List at least one config.")
            return _rules(groups, config, overrides)
    config |= overrides
    if not config or (_is_dense(own) and config["sparsity"] is None):
        return [Rule(parse_filter(config.get("param_filter")))]
    if config.get("sparsity", 0) is None and not config.keys() & {"pattern", "init_method"}:
        others = ", ".join(sorted(config.keys() - {"sparsity", "param_filter"}))
        raise OptionError(
            "sparsity",
            f"is blank or None, but the rule has {others}. Give a level such as 0.9. For a dense "
            "rule, give no other option than param_filter.",
        )
    algorithm = _options.choice("algorithm", config.pop("algorithm", "static"), ALGORITHMS)
    for key in config.keys() - _OPTIONS[algorithm]:
        takers = ", ".join(name for name, known in _OPTIONS.items() if key in known)
        raise OptionError(
            key, f"is no option of {algorithm}. Remove it, or set algorithm to one of: {takers}."
        )
    if algorithm == "dynamic":
        config.setdefault("update_mask", None)
    return list(ALGORITHMS[algorithm](**config).rules)
