"""The index in a weight file's metadata, which has an entry for each tensor."""

import json
import zlib
from typing import Any

import jax
import numpy as np

from jaxsparse._core.trees import listing
from jaxsparse._numerics.mx import Codec
from jaxsparse._tools.tensor_encoding import Parts, decode

Index = dict[str, dict[str, Any]]

_VERSION = "1"


class WrongFile(Exception):
    """A sound file that is not the right one."""


def entry_for(
    path: jax.tree_util.KeyPath, array: np.ndarray, parts: Parts, codec: Codec | None
) -> dict[str, Any]:
    """What `read_tensor` needs to rebuild `array` from `parts`."""
    fields = None
    if codec is not None and ":codes" in parts:
        fields = {key: value for key, value in codec._asdict().items() if value != ()}
    entry = {
        "path": [_plain_key(key) for key in path],
        "shape": array.shape,
        "dtype": array.dtype.name,
        "parts": sorted(parts),
        "codec": fields,
    }
    return entry | {"crc32": _checksum(entry, parts)}


def to_metadata(index: Index) -> dict[str, str]:
    """The metadata of a safetensors file."""
    return {"format": "jaxsparse", "version": _VERSION, "tensors": json.dumps(index)}


def read_index(file: Any) -> Index:
    """The index of an open safetensors file, checked against its tensors."""
    metadata = file.metadata() or {}
    if metadata.get("format") != "jaxsparse":
        raise WrongFile("was not written by jaxsparse.save. Read it with safetensors itself.")
    if metadata["version"] != _VERSION:
        raise WrongFile(
            f"has format version {metadata['version']!r}, but this release reads version "
            f"{_VERSION}. Upgrade jaxsparse."
        )
    index = json.loads(metadata["tensors"])
    listed = {name + part for name, entry in index.items() for part in entry["parts"]}
    if odd := set(file.keys()) ^ listed:
        raise ValueError(f"its index and its tensors differ on {listing(sorted(odd))}")
    _check_paths(index)
    return index


def read_tensor(file: Any, name: str, entry: dict[str, Any]) -> np.ndarray:
    """One tensor of an open safetensors file."""
    parts = {part: file.get_tensor(name + part) for part in entry["parts"]}
    if entry["crc32"] != _checksum({k: v for k, v in entry.items() if k != "crc32"}, parts):
        raise ValueError(f"the checksum of {name!r} is wrong")
    codec = Codec(**entry["codec"]) if entry["codec"] else None
    return decode(parts, tuple(entry["shape"]), jax.numpy.dtype(entry["dtype"]), codec)


def _check_paths(index: Index) -> None:
    """In nested dicts, a tensor at another's path, or on the way to it, would take its place."""
    owners: dict[tuple[Any, ...], str] = {}
    for name, entry in sorted(index.items(), key=lambda item: len(item[1]["path"])):
        path = tuple(entry["path"])
        for depth in range(len(path) + 1):
            if path[:depth] in owners:
                raise ValueError(f"{owners[path[:depth]]!r} and {name!r} have the same path")
        owners[path] = name


def _plain_key(key: Any) -> str | int:
    value = getattr(key, "key", getattr(key, "idx", None))
    return value if isinstance(value, int) else jax.tree_util.keystr((key,), simple=True)


def _checksum(entry: dict[str, Any], parts: Parts) -> int:
    crc = zlib.crc32(json.dumps(entry, sort_keys=True).encode())
    for part in sorted(parts):
        crc = zlib.crc32(parts[part].reshape(-1).view(np.uint8).data, crc)
    return crc
