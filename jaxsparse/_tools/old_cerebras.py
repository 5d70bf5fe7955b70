"""The spellings of Cerebras's releases 2.0 and 2.1, in which many Model Zoo configs are written."""

import re
from typing import Any

from jaxsparse._core.options import OptionError, is_mapping, table, within

_UPDATE_KEYS = {"freq", "start", "stop", "steps"}
_AS_GLOB = {".*": "*", ".+": "?*", ".": "?", r"\.": ".", r"\d": "[0-9]"}
_PIECE = r"\.[*+]?|\\[.d]|\[[\w-]+\]|[\w/~:-]"


def modernised(entries: dict[str, Any]) -> dict[str, Any]:
    """A rule's entries, with `update` for the old `schedule`, and globs for regular expressions."""
    entries = dict(entries)
    if "update" not in entries and (update := _update_in_schedule(entries)):
        del entries["schedule"]
        entries["update"] = update
    if (patterns := entries.pop("param_name_patterns", None)) is None:
        return entries
    with within("param_name_patterns"):
        if clash := entries.keys() & {"param_filter", "groups"}:
            raise OptionError("", f"is an older spelling of {clash.pop()}. Remove one.")
        if is_mapping(patterns):
            groups = [table(own or {}) | {"param_filter": _glob(p)} for p, own in patterns.items()]
            return entries | {"groups": groups}
        listed = patterns if isinstance(patterns, list | tuple) else [patterns]
        return entries | {"param_filter": [_glob(pattern) for pattern in listed]}


def _update_in_schedule(entries: dict[str, Any]) -> dict[str, Any] | None:
    """`schedule` now means the level. Steps in it, or a level beside it, show the old use."""
    schedule = entries.get("schedule")
    if is_mapping(schedule):
        options = table(schedule)
        return options if options.keys() <= _UPDATE_KEYS else None
    if "sparsity" not in entries:
        return None
    if isinstance(schedule, list | tuple) and all(type(step) is int for step in schedule):
        return {"steps": schedule}
    return {"freq": schedule} if type(schedule) is int else None


def _glob(pattern: Any) -> str:
    """The glob that takes the names in which `re.search` finds `pattern`."""
    body = str(pattern).removeprefix("^").removesuffix("$")
    pieces = re.findall(_PIECE, body)
    if not isinstance(pattern, str) or "".join(pieces) != body:
        raise OptionError(
            "",
            f"no glob equals the regular expression {pattern!r}. Write param_filter in its place, "
            "with a list of globs such as '*.fc1.weight'.",
        )
    start, end = "" if pattern.startswith("^") else "*", "" if pattern.endswith("$") else "*"
    return re.sub(r"\*+", "*", start + "".join(_AS_GLOB.get(p, p) for p in pieces) + end)
