"""`save` and `load`: weights in one small safetensors file."""

import json
import os
import pathlib
import tempfile
import warnings
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.trees import PyTree, arrays, listing, name_of, named, put, unboxed
from jaxsparse._numerics.mx import Codec
from jaxsparse._stages.opt_state import states_in
from jaxsparse._stages.states import CompressionState, codecs_of
from jaxsparse._tools.inference import densified
from jaxsparse._tools.tensor_encoding import Parts, decode, encode

_VERSION = "1"


def save(path: str | os.PathLike[str], params: PyTree, opt_state: PyTree = None) -> None:
    """Writes the weights bit for bit, each in its smallest encoding. The write is atomic.

    Args:
      path: the file to write, by convention `*.safetensors`.
      params: the weights. Zeros cost one bit each.
      opt_state: tells which weights are compressed, so that they are stored as MX codes. The
        state itself is not saved.

    Example:
      >>> folder = tempfile.TemporaryDirectory()
      >>> save(f"{folder.name}/model.safetensors", {"kernel": jnp.eye(64)})
      >>> os.path.getsize(f"{folder.name}/model.safetensors") < 64 * 64 * 4 / 10
      True
    """
    import safetensors.numpy

    target, params = _file(path).resolve(), densified(params)
    leaves, codecs = _savable(params), {}
    for state in [] if opt_state is None else states_in(opt_state):
        if isinstance(state, CompressionState):
            codecs.update(codecs_of(state, arrays(params)))
    paths = {name_of(keys): unboxed(keys) for keys, _ in jax.tree.leaves_with_path(params)}

    tensors, index, off_grid = {}, {}, []
    for name, leaf in leaves.items():
        array = np.asarray(leaf)
        parts, on_grid = encode(array, codecs.get(name))
        if clash := [name + part for part in parts if part and name + part in leaves]:
            raise ValueError(f"params: the format needs the name {clash[0]!r}. Rename that one.")
        entry = {
            "path": [_plain_key(key) for key in paths[name]],
            "shape": array.shape,
            "dtype": array.dtype.name,
            "parts": sorted(parts),
            "codec": codecs[name]._asdict() if ":codes" in parts else None,
        }
        index[name] = entry | {"crc32": _checksum(entry, parts)}
        tensors.update({name + part: values for part, values in parts.items()})
        off_grid += [] if on_grid else [name]
    if off_grid:
        warnings.warn(
            f"Not on their MX grid, so stored exactly but uncompressed: {listing(off_grid)}. "
            "Call jaxsparse.apply_masks first for a smaller file.",
            stacklevel=2,
        )

    metadata = {"format": "jaxsparse", "version": _VERSION, "tensors": json.dumps(index)}
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        with open(draft := os.path.join(folder, "draft"), "wb") as file:
            file.write(safetensors.numpy.save(tensors, metadata))
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)


def load(path: str | os.PathLike[str], like: PyTree = None) -> PyTree:
    """Reads the weights that `save` wrote.

    Args:
      path: the file.
      like: a tree of arrays or `jax.ShapeDtypeStruct`s, whose structure and sharding the result
        takes. Its names, shapes and dtypes must be those in the file.

    Returns:
      The weights, as nested dicts unless `like` is given.

    Example:
      >>> folder = tempfile.TemporaryDirectory()
      >>> save(f"{folder.name}/model.safetensors", {"dense": {"kernel": jnp.eye(2)}})
      >>> load(f"{folder.name}/model.safetensors")["dense"]["kernel"].tolist()
      [[1.0, 0.0], [0.0, 1.0]]
    """
    import safetensors

    path, wanted = _file(path), None if like is None else _savable(like)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            index = _index(file.metadata() or {}, set(file.keys()))
            if wanted is not None:
                _check_like(index, wanted)
            found = {name: _read(file, name, entry) for name, entry in index.items()}
            if wanted is None:
                return _nested(
                    {tuple(index[n]["path"]): _placed(a, None) for n, a in found.items()}
                )
    except _Refusal as error:
        raise ValueError(f"{os.fspath(path)!r} {error}") from None
    except (
        safetensors.SafetensorError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
    ) as error:
        raise ValueError(
            f"{os.fspath(path)!r} is truncated, damaged or no safetensors file ({error!r}). "
            "Copy or save it again."
        ) from None
    return put(like, {name: _placed(array, wanted[name]) for name, array in found.items()})


class _Refusal(Exception):
    """A sound file that is not the right one."""


def _file(path: Any) -> pathlib.Path:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path: got a {type(path).__name__}. The file's path comes first.")
    if os.path.isdir(path):
        raise ValueError(f"path: {os.fspath(path)!r} is a folder. Give the path of one file.")
    return pathlib.Path(path)


def _savable(tree: PyTree) -> dict[str, Any]:
    """The leaves, less the functions that an Equinox model has among them."""
    leaves = {name: leaf for name, leaf in named(tree).items() if not callable(leaf)}
    for name, leaf in leaves.items():
        dtype = leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype
        if not (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_):
            raise ValueError(
                f"{name!r} is {dtype}, not a number. Leave it out; in NNX, pass "
                "nnx.state(model, (nnx.Param, nnx.BatchStat))."
            )
    return leaves


def _plain_key(key: Any) -> str | int:
    value = getattr(key, "key", getattr(key, "idx", None))
    return value if isinstance(value, int) else jax.tree_util.keystr((key,), simple=True)


def _checksum(entry: dict[str, Any], parts: Parts) -> int:
    crc = zlib.crc32(json.dumps(entry, sort_keys=True).encode())
    for part in sorted(parts):
        crc = zlib.crc32(parts[part].reshape(-1).view(np.uint8).data, crc)
    return crc


def _index(metadata: dict[str, str], keys: set[str]) -> dict[str, Any]:
    if metadata.get("format") != "jaxsparse":
        raise _Refusal("was not written by jaxsparse.save. Read it with safetensors itself.")
    if metadata["version"] != _VERSION:
        raise _Refusal(
            f"has format version {metadata['version']!r}, but this release reads version "
            f"{_VERSION}. Upgrade jaxsparse."
        )
    index = json.loads(metadata["tensors"])
    if odd := keys ^ {name + part for name, entry in index.items() for part in entry["parts"]}:
        raise ValueError(f"its index and its tensors differ on {listing(sorted(odd))}")
    return index


def _check_like(index: dict[str, Any], wanted: dict[str, Any]) -> None:
    fix = "Pass the model that was saved as like, or leave like out."
    if odd := index.keys() ^ wanted.keys():
        raise _Refusal(f"and like do not both have {listing(sorted(odd))}. {fix}")
    for name, leaf in wanted.items():
        leaf = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
        stored = index[name]["dtype"], tuple(index[name]["shape"])
        if stored != (leaf.dtype.name, leaf.shape):
            raise _Refusal(
                f"has {name!r} as {stored[0]} {stored[1]}, but like has {leaf.dtype} "
                f"{leaf.shape}. {fix}"
            )


def _read(file: Any, name: str, entry: dict[str, Any]) -> np.ndarray:
    parts = {part: file.get_tensor(name + part) for part in entry["parts"]}
    if entry["crc32"] != _checksum({k: v for k, v in entry.items() if k != "crc32"}, parts):
        raise ValueError(f"the checksum of {name!r} is wrong")
    codec = Codec(**entry["codec"]) if entry["codec"] else None
    return decode(parts, tuple(entry["shape"]), jnp.dtype(entry["dtype"]), codec)


def _placed(array: np.ndarray, like: Any) -> Any:
    if isinstance(like, int | float | complex):
        return type(like)(array)
    # Outside x64 mode a JAX array would round 64-bit values.
    if isinstance(like, np.ndarray) or jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array
    return jax.device_put(array, getattr(like, "sharding", None))


def _nested(leaves: dict[tuple[Any, ...], Any]) -> PyTree:
    root: dict[Any, Any] = {}
    for path, leaf in leaves.items():
        node, keys = root, (None, *path)
        for key in keys[:-1]:
            node = node.setdefault(key, {})
        node[keys[-1]] = leaf
    return root.get(None, {})
