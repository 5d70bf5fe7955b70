"""`from_config`: mappings, YAML and JSON files, and Cerebras Model Zoo files."""

import difflib
import os
from collections.abc import Callable, Iterator
from typing import Any

import optax

from jaxsparse._core import options as _options
from jaxsparse._core.options import OptionError, within
from jaxsparse._core.trees import PyTree
from jaxsparse._stages.algorithms import ALGORITHMS
from jaxsparse._stages.compression import compress
from jaxsparse._stages.selective_grad import selective_grad
from jaxsparse._stages.stage import stages_in
from jaxsparse._tools.config_files import check_size, read_config
from jaxsparse._tools.paths import local_path
from jaxsparse._tools.sparsify import RULE_KEYS, sparsify

_SECTIONS = ("sparsity", "selective_grads", "compressions")
_OLDER = {"selective_grad": "selective_grads", "compression": "compressions"}
_CALLBACKS = {"selectivegrad": "selective_grads", "weightcompression": "compressions"}


def from_config(config: Any) -> optax.GradientTransformationExtraArgs:
    """Builds sparsity, selective gradients and compression, chained in that order.

    Args:
      config: a mapping, or the path of a YAML or JSON file, with any of `sparsity`,
        `selective_grads` and `compressions`. A whole Cerebras Model Zoo file works too.

    Returns:
      An Optax transformation, to go ahead of the optimizer.

    Example:
      >>> config = {
      ...     "sparsity": {"algorithm": "rigl", "sparsity": 0.9, "update": {"freq": 100}},
      ...     "compressions": {"format": "mx8", "param_filter": "*.kernel"},
      ... }
      >>> tx = optax.chain(from_config(config), optax.adam(1e-3))
    """
    source = os.fspath(config) if isinstance(config, str | os.PathLike) else ""
    with within(source, ": "):
        config = read_config(local_path("config", source)) if source else config
        check_size(config)
        sections = list(_sections(config))
        if not sections and (source or len(config)):
            raise OptionError("", f"found none of the sections {', '.join(_SECTIONS)}. Add one.")
        stages = list(_stages(sections)) or [("sparsity", sparsify(None))]

    def init(params: PyTree) -> PyTree:
        states = []
        for path, stage in stages:
            with within(source, ": "), within(path):
                states.append(stage.init(params))
        return tuple(stages_in(states)) if len(states) > 1 else states[0]

    if len(stages) > 1:
        chain = optax.chain(*(stage for _, stage in stages))
        return optax.GradientTransformationExtraArgs(init, chain.update)
    # One stage stays itself, so `compact` takes it and checkpoints move to and from `sparsify`.
    return stages[0][1]._replace(init=init)


def _child(parent: dict[str, Any], key: str) -> dict[str, Any]:
    with within(key):
        return _options.table(parent[key]) if _options.is_mapping(parent.get(key)) else {}


def _sections(config: Any) -> Iterator[tuple[str, str, Any]]:
    """Yields (section, path of its key, content) for each place where a section may stand."""
    top = _options.table(config)
    _check_top_level(top)
    yield from ((key, key, top[key]) for key in _SECTIONS if key in top)

    trainer = _child(_child(top, "trainer"), "init")
    if "sparsity" in trainer:
        yield "sparsity", "trainer.init.sparsity", trainer["sparsity"]
    for path, model in (
        ("model", _child(top, "model")),
        ("trainer.init.model", _child(trainer, "model")),
    ):
        yield from (
            (new, f"{path}.{old}", model[old]) for old, new in _OLDER.items() if old in model
        )

    for place, callback in _each("trainer.init.callbacks", trainer.get("callbacks")):
        for name, content in callback.items() if _options.is_mapping(callback) else ():
            if section := _CALLBACKS.get(str(name).lower()):
                arguments = _options.table(content) if _options.is_mapping(content) else {}
                if list(arguments) == [section]:
                    yield section, f"{place}.{name}.{section}", arguments[section]
                else:
                    yield section, f"{place}.{name}", content


def _check_top_level(top: dict[str, Any]) -> None:
    """Unrelated sections are ignored, so catch the keys that were surely meant for us."""
    if isinstance(top.get("trainer"), list):
        raise OptionError("trainer", "lists several training phases. Pass one of them.")
    for key in top.keys() - _SECTIONS:
        if key == "compress" or difflib.get_close_matches(key, _SECTIONS, cutoff=0.85):
            _options.check_keys([key], _SECTIONS)
        unrelated = key == "seed" or (key == "type" and str(top[key]).lower() not in ALGORITHMS)
        option = difflib.get_close_matches(key, RULE_KEYS, n=1, cutoff=0.9)
        if option and "sparsity" in top and not unrelated:
            raise OptionError(
                key,
                "stands beside the section 'sparsity', but looks like one of its options. Move it "
                f"inside: {{'sparsity': {{'sparsity': 0.9, {option[0]!r}: ...}}}}.",
            )


def _each(path: str, content: Any) -> list[tuple[str, Any]]:
    if isinstance(content, list | tuple):
        return [(f"{path}[{i}]", entry) for i, entry in enumerate(content)]
    is_blank = content is None or (_options.is_mapping(content) and not len(content))
    return [] if is_blank else [(path, content)]


def _stages(sections: list[tuple[str, str, Any]]) -> Iterator[tuple[str, Any]]:
    def places(wanted: str) -> list[tuple[str, Any]]:
        return [(path, content) for section, path, content in sections if section == wanted]

    sparsity = [(path, content) for path, content in places("sparsity") if content is not None]
    if len(sparsity) > 1:
        raise OptionError(sparsity[1][0], f"is also given as {sparsity[0][0]}. Remove one.")
    for path, content in sparsity:
        with within(path):
            stage: Any = sparsify(content)
        yield path, stage

    makers: dict[str, Callable[..., Any]] = {
        "selective_grads": selective_grad,
        "compressions": compress,
    }
    for wanted, make in makers.items():
        entries = [entry for place in places(wanted) for entry in _each(*place)]
        for path, entry in entries:
            with within(path):
                stage = _options.call(make, _options.table(entry))
            yield path, stage
