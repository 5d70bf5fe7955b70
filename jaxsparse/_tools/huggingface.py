"""`to_huggingface`: a folder that `transformers` loads."""

import json
import os
import pathlib
import re
import tempfile
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsparse._core import options
from jaxsparse._core.options import OptionError
from jaxsparse._core.trees import PyTree, arrays, listing
from jaxsparse._numerics.mx import FORMATS, Codec
from jaxsparse._tools.atomic import write_atomically
from jaxsparse._tools.inference import densified
from jaxsparse._tools.mx_blocks import coded
from jaxsparse._tools.paths import local_path
from jaxsparse._tools.tensor_encoding import pack
from jaxsparse.models import _source

Tensors = dict[str, np.ndarray]

_PACKINGS = {"mxfp4": "mxfp4-pack-quantized", "mxfp8": "mxfp8-quantized"}
_BLOCK_SIZE = 32
_HEAD = "lm_head.weight"
_METADATA = {"format": "pt", "writer": "jaxsparse"}
# These have `Conv1D` layers. compressed-tensors unpacks only `Linear`, and would leave them random.
_WITHOUT_LINEAR = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")


def to_huggingface(
    folder: str | os.PathLike[str],
    params: PyTree,
    source: str | os.PathLike[str],
    format: str | None = None,
) -> None:
    """Writes a folder that `transformers` loads with `from_pretrained`. The write is atomic.

    Args:
      folder: a new or empty folder, or an earlier export, which is replaced.
      params: the weights, with the names and shapes that they have in `source`.
      source: the name or folder of the model that they came from. It gives the config and the
        tokenizer.
      format: `"mxfp4"` or `"mxfp8"` packs the matrices that `quantize` or `compress` has put on
        that grid, as compressed-tensors reads them. They are stored exactly, and the model then
        loads as bfloat16.

    Example:
      >>> from jaxsparse import models, quantize
      >>> name = "HuggingFaceTB/SmolLM2-135M-Instruct"
      >>> _, params = models.from_huggingface(name)  # doctest: +SKIP
      >>> to_huggingface("out", quantize(params, "mxfp4"), name, "mxfp4")  # doctest: +SKIP
    """
    import safetensors.numpy

    if not isinstance(folder, str | os.PathLike):
        raise OptionError("folder", f"got a {type(folder).__name__}. The folder comes first.")
    target = local_path("folder", folder).resolve()
    format = None if format is None else options.choice("format", format, _PACKINGS)
    origin = _source.folder_of(source)
    config = _source.config_of(origin)
    companions = [path for glob in _source.COMPANIONS for path in origin.glob(glob)]
    files = {path.name: path.read_bytes() for path in companions if path.is_file()}
    _require_replaceable(target)

    tensors = _matched(arrays(densified(params)), origin, config)
    # `transformers` casts to the config's dtype, which would round weights tuned in float32.
    dtypes = {x.dtype for x in tensors.values() if jnp.issubdtype(x.dtype, jnp.floating)}
    config["dtype"] = config["torch_dtype"] = jnp.result_type(*dtypes).name
    if format is not None:
        # compressed-tensors unpacks to bfloat16, and the first product fails in any other model.
        config["dtype"] = config["torch_dtype"] = "bfloat16"
        tensors, config["quantization_config"] = _packed(tensors, format, config)
    files["config.json"] = json.dumps(config, indent=2).encode() + b"\n"
    files["model.safetensors"] = safetensors.numpy.save(tensors, _METADATA)
    _write_folder(target, files)


def _matched(given: dict[str, Any], origin: pathlib.Path, config: dict[str, Any]) -> Tensors:
    """The tensors to write. `transformers` would start one that it does not find at random."""
    import safetensors

    shapes: dict[str, tuple[int, ...]] = {}
    for path in _source.weight_files(origin):
        with safetensors.safe_open(path, "numpy") as file:
            shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    # The writer takes an array's memory as it lies, so a transposed view would be scrambled.
    tensors = {name: np.asarray(array, order="C") for name, array in given.items()}
    if config.get("tie_word_embeddings", _HEAD not in shapes):
        shapes.pop(_HEAD, None)
        head = tensors.pop(_HEAD, None)
        if head is not None and not any(np.array_equal(head, other) for other in tensors.values()):
            raise OptionError(
                "params",
                f"{_HEAD!r} differs from the embedding, but source ties them. Leave it out of "
                "params, and have the model use the embedding.",
            )
    fix = "Give the weights under the names and shapes of source's model.safetensors."
    for problem, names in [
        ("lacks", shapes.keys() - tensors.keys()),
        ("has the unknown", tensors.keys() - shapes.keys()),
    ]:
        if odd := sorted(name for name in names if not _source.BUFFER.fullmatch(name)):
            raise OptionError("params", f"{problem} {listing(odd)}. {fix}")
    for name, tensor in tensors.items():
        if tensor.shape != shapes.get(name, tensor.shape):
            raise OptionError("params", f"{name!r} is {tensor.shape}, not {shapes[name]}. {fix}")
    return tensors


def _packed(tensors: Tensors, format: str, config: dict[str, Any]) -> tuple[Tensors, Any]:
    """The tensors with those on the grid packed, and the config that tells of them."""
    if config.get("model_type") in _WITHOUT_LINEAR:
        raise OptionError(
            "format",
            f"compressed-tensors cannot read the Conv1D layers of {config['model_type']!r} packed. "
            "Leave format out: the weights keep their values, at full size.",
        )
    result, modules = dict(tensors), []
    for name, tensor in tensors.items():
        is_matrix = name.endswith(".weight") and tensor.ndim == 2
        if not is_matrix or tensor.shape[1] % _BLOCK_SIZE or "embed" in name:
            continue
        if found := coded(tensor, Codec(format, _BLOCK_SIZE, tensor.shape, 1)):
            modules.append(name.removesuffix(".weight"))
            result[f"{name}_scale"] = found.scales
            if format == "mxfp8":
                result[name] = found.codes.view(jnp.float8_e4m3fn)
            else:
                result[f"{name}_packed"] = pack(found.codes.ravel(), 4).reshape(len(tensor), -1)
                del result[name]
    if not modules:
        raise OptionError(
            "format",
            f"no matrix is on the {format} grid, in blocks of {_BLOCK_SIZE} along its last axis. "
            f"Call jaxsparse.quantize(params, {format!r}) first, or leave format out.",
        )
    weights = {"num_bits": FORMATS[format].bits, "type": "float", "symmetric": True}
    weights |= {"strategy": "group", "group_size": _BLOCK_SIZE, "scale_dtype": "torch.uint8"}
    # A checkpoint of the bare model lacks the prefix that its modules have under a head.
    targets = [rf"re:(.*\.)?{re.escape(module)}$" for module in modules]
    return result, {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": _PACKINGS[format],
        "config_groups": {
            "group_0": {"targets": targets, "weights": weights, "format": _PACKINGS[format]}
        },
        "ignore": [],
    }


def _require_replaceable(target: pathlib.Path) -> None:
    import safetensors

    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    weights, ours = target / "model.safetensors", ["config.json", "model.safetensors"]
    if weights.is_file():
        known = {path for glob in ours + _source.COMPANIONS for path in target.glob(glob)}
        with safetensors.safe_open(weights, "numpy") as file:
            if file.metadata() == _METADATA and set(target.iterdir()) <= known:
                return
    raise OptionError(
        "folder", f"{str(target)!r} holds more than an earlier export. Give a new or empty folder."
    )


def _write_folder(target: pathlib.Path, files: dict[str, bytes]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=target.parent) as scratch:
        new, old = pathlib.Path(scratch, "new"), pathlib.Path(scratch, "old")
        for name, data in files.items():
            write_atomically(new / name, data)
        try:
            if target.exists():  # a rename cannot replace a folder that has files
                new.chmod(target.stat().st_mode)
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
