"""Reading a YAML or JSON file, within limits that no real config reaches."""

import collections
import json
import pathlib
from collections.abc import Iterable
from typing import Any

from jaxsparse._core.options import OptionError

_LARGEST_FILE = 1 << 20
_MOST_IN_A_FILE, _MOST_IN_MEMORY, _DEEPEST = 20_000, 200_000, 50


def read_config(path: pathlib.Path) -> Any:
    """The content of a config file."""
    from ruamel import yaml  # YAML 1.2, in which 1e-3 is a number and 2:4 is text

    with path.open("rb") as file:
        data = file.read(_LARGEST_FILE + 1)
    if len(data) > _LARGEST_FILE:
        raise OptionError("", "is larger than 1 MiB, the limit for a config. Check the path.")
    try:
        if path.suffix.lower() == ".json":
            config = json.loads(data, object_pairs_hook=_without_repeats)
            check_size(config, _MOST_IN_A_FILE)
            return config
        _check_aliases(yaml.YAML(typ="safe", pure=True).parse(data))
        return yaml.YAML(typ="safe", pure=True).load(data) or {}
    except OptionError:
        raise
    except (ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise OptionError(
            "", f"is not valid YAML or JSON (a glob that starts with * needs quotes): {error}"
        ) from None


def check_size(config: Any, most: int = _MOST_IN_MEMORY) -> None:
    """Refuses a config that holds itself, or that repeats its parts beyond reason."""
    level, count = [config], 0
    for _ in range(_DEEPEST):
        containers = [value for value in level if isinstance(value, dict | list | tuple)]
        count += sum(map(len, containers))
        _check_count(count, most)
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    if level:
        raise _too_deep()


def _check_aliases(events: Iterable[Any]) -> None:
    """Counts the values that a YAML file stands for, before anything expands its aliases."""
    from ruamel import yaml

    count, opened = 0, []
    sizes: dict[str | None, int | None] = {}  # by anchor; None until its collection ends
    for event in events:
        if isinstance(event, yaml.AliasEvent):
            size = sizes.get(event.anchor, 0)
            if size is None:
                raise OptionError("", f"the alias *{event.anchor} lies inside its own anchor.")
            count += size
        elif isinstance(event, yaml.ScalarEvent):
            size = sizes[event.anchor] = 1 + len(event.value) // 100  # long text counts for more
            count += size
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = None
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        _check_count(count, _MOST_IN_A_FILE)
        if len(opened) > _DEEPEST:
            raise _too_deep()


def _check_count(count: int, most: int) -> None:
    if count > most:
        raise OptionError(
            "",
            f"has more than {most:,} values, the limit for a config. What an alias repeats counts "
            "each time. Use globs and schedules in place of long lists.",
        )


def _too_deep() -> OptionError:
    return OptionError("", f"holds itself, or nests more than {_DEEPEST} deep. Flatten it.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"found duplicate key {key!r}")
    return entries
