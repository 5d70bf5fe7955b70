"""`save` and `load`: weights in one small safetensors file."""

import os
import pathlib
import re
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.trees import PyTree, arrays, listing, name_of, named, put, unboxed
from jaxsparse._stages.stage import facts_of
from jaxsparse._tools import file_index
from jaxsparse._tools.atomic import write_atomically
from jaxsparse._tools.file_index import Index, WrongFile
from jaxsparse._tools.inference import densified
from jaxsparse._tools.mx_blocks import coded, find_grid
from jaxsparse._tools.paths import local_path
from jaxsparse._tools.tensor_encoding import encode

_METHODS_OF_MODULES = ("apply", "iter_modules", "params_dict", "get_weights")
_NAMES_THAT_HUGGING_FACE_READS = re.compile(
    r"(diffusion_pytorch_)?model(\.\w+)?(-\d+-of-\d+)?\.safetensors", re.IGNORECASE
)


def save(path: str | os.PathLike[str], params: PyTree, opt_state: PyTree = None) -> None:
    """Writes the weights bit for bit, each in its smallest encoding. The write is atomic.

    Args:
      path: the file to write, by convention `*.safetensors`.
      params: the weights. Zeros cost one bit each, and matrices that lie on an MX grid are
        stored as its codes.
      opt_state: gives the grids of `compress`, which are otherwise found from the values. It is
        needed for vectors, and for unusual block sizes. The state itself is not saved.

    Example:
      >>> import tempfile
      >>> folder = tempfile.TemporaryDirectory()
      >>> save(f"{folder.name}/model.safetensors", {"kernel": jnp.eye(64)})
      >>> os.path.getsize(f"{folder.name}/model.safetensors") < 64 * 64 * 4 / 10
      True
    """
    import safetensors.numpy

    target, params = _file(path), densified(params)
    _refuse_model_folder(target)
    leaves = _savable(params, "params")
    facts = {} if opt_state is None else facts_of(opt_state, arrays(params))
    codecs = {name: own["codec"] for name, own in facts.items() if "codec" in own}
    paths = {name_of(keys): unboxed(keys) for keys, _ in jax.tree.leaves_with_path(params)}

    tensors, index, off_grid = {}, {}, []
    for name, leaf in leaves.items():
        array = np.asarray(leaf)
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        on_grid = coded(array, codecs[name]) if name in codecs else find_grid(array)
        if name in codecs and on_grid is None:
            off_grid.append(name)
        parts = encode(array, on_grid)
        needed = [name + part for part in parts if part] + ["__metadata__"]
        if clash := [other for other in needed if other in leaves]:
            raise ValueError(f"params: the format needs the name {clash[0]!r}. Rename that one.")
        codec = on_grid.codec if on_grid else None
        index[name] = file_index.entry_for(paths[name], array, parts, codec)
        tensors.update({name + part: values for part, values in parts.items()})
    if off_grid:
        warnings.warn(
            f"Not on their MX grid, so stored exactly but uncompressed: {listing(off_grid)}. "
            "Call jaxsparse.apply_masks first for a smaller file.",
            stacklevel=2,
        )
    data = safetensors.numpy.save(tensors, file_index.to_metadata(index))
    write_atomically(target.resolve(), data)


def load(path: str | os.PathLike[str], like: PyTree = None) -> PyTree:
    """Reads the weights that `save` wrote.

    Args:
      path: the file.
      like: a tree of arrays or `jax.ShapeDtypeStruct`s, whose structure and sharding the result
        takes. Its names, shapes and dtypes must be those in the file.

    Returns:
      The weights, as nested dicts unless `like` is given.

    Example:
      >>> import tempfile
      >>> folder = tempfile.TemporaryDirectory()
      >>> save(f"{folder.name}/model.safetensors", {"dense": {"kernel": jnp.eye(2)}})
      >>> load(f"{folder.name}/model.safetensors")["dense"]["kernel"].tolist()
      [[1.0, 0.0], [0.0, 1.0]]
    """
    import safetensors

    path, wanted = _file(path), {} if like is None else _savable(like, "like")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            index, found = file_index.read_index(file), {}
            if like is not None:
                _check_like(index, wanted)
            for name, entry in index.items():
                found[name] = file_index.read_tensor(file, name, entry)
    except WrongFile as error:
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
    placed = {name: _placed(found.pop(name), wanted.get(name)) for name in index}
    if like is None:
        return _nested({tuple(index[name]["path"]): leaf for name, leaf in placed.items()})
    return put(like, placed)


def _file(path: Any) -> pathlib.Path:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path: got a {type(path).__name__}. The file's path comes first.")
    file = local_path("path", path)
    if file.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise ValueError(f"path: {os.fspath(path)!r} is a folder. Give the path of one file.")
    if file.exists() and not file.is_file():
        raise ValueError(f"path: {os.fspath(path)!r} is a device or a pipe. Give a file's path.")
    return file


def _refuse_model_folder(target: pathlib.Path) -> None:
    """`transformers` would find none of its tensors in our file, and start the model at random."""
    config = target.with_name("config.json")
    if not (_NAMES_THAT_HUGGING_FACE_READS.fullmatch(target.name) and config.is_file()):
        return
    if re.search(rb'"(model_type|architectures?|_class_name)"\s*:', config.read_bytes()):
        raise ValueError(
            f"path: {os.fspath(target)!r} stands beside a Hugging Face config.json, but "
            "transformers cannot read this format, and would load a random model. Call "
            "jaxsparse.to_huggingface, or save under another name."
        )


def _savable(tree: PyTree, key: str) -> dict[str, Any]:
    """The leaves, less the functions that an Equinox model has among them."""
    fix = "Pass its weights: Linen's variables, or nnx.state(model, (nnx.Param, nnx.BatchStat))."
    leaves = {}
    for name, leaf in named(tree).items():
        if callable(leaf) and _is_model(leaf):
            raise ValueError(f"{key}: {name or 'this'} is a {type(leaf).__name__}. {fix}")
        if callable(leaf):
            continue
        dtype = leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype
        if not (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_):
            raise ValueError(
                f"{name!r} is {dtype}, not a number. Leave it out; in NNX, pass "
                "nnx.state(model, (nnx.Param, nnx.BatchStat))."
            )
        leaves[name] = leaf
    if not leaves:
        raise ValueError(f"{key}: got a {type(tree).__name__} with no arrays in it. {fix}")
    return leaves


def _is_model(leaf: Any) -> bool:
    """Tells a model that is no pytree, whose weights would be lost, from a plain function."""
    held = jax.tree.leaves([getattr(leaf, key, None) for key in ("__dict__", "args", "keywords")])
    has_arrays = any(isinstance(value, jax.Array | np.ndarray) for value in held)
    return has_arrays or any(hasattr(leaf, method) for method in _METHODS_OF_MODULES)


def _check_like(index: Index, wanted: dict[str, Any]) -> None:
    fix = "Pass the model that was saved as like, or leave like out."
    if odd := index.keys() ^ wanted.keys():
        raise WrongFile(f"and like do not both have {listing(sorted(odd))}. {fix}")
    for name, leaf in wanted.items():
        leaf = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
        stored = index[name]["dtype"], tuple(index[name]["shape"])
        if stored != (leaf.dtype.name, leaf.shape):
            raise WrongFile(
                f"has {name!r} as {stored[0]} {stored[1]}, but like has {leaf.dtype} "
                f"{leaf.shape}. {fix}"
            )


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
