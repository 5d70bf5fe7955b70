"""A Hugging Face model's files, from its name or its folder."""

import json
import os
import pathlib
import re
from typing import Any

# What an old checkpoint may hold beside its weights, and `transformers` makes anew.
BUFFER = re.compile(r".*(\.attn\.(masked_)?bias|\.inv_freq|\.position_ids)")

COMPANIONS = [
    *("generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("vocab.*", "merges.txt", "normalizer.json", "spiece.model", "sentencepiece*.model"),
]


def folder_of(source: str | os.PathLike[str]) -> pathlib.Path:
    """The folder `source`, or else the download of the model with that name."""
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"source: got a {type(source).__name__}. Give a model's name or folder.")
    folder = pathlib.Path(source).expanduser()
    is_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source)
    if is_name and not folder.is_dir():
        import huggingface_hub

        wanted = ["config.json", "model*.safetensors", "model.safetensors.index.json", *COMPANIONS]
        folder = pathlib.Path(huggingface_hub.snapshot_download(str(source), allow_patterns=wanted))
    if not (folder / "config.json").is_file() or not weight_files(folder):
        raise ValueError(
            f"source: {os.fspath(source)!r} has no config.json and model.safetensors. Give a "
            "model's name, such as 'distilbert/distilgpt2', or a folder from save_pretrained."
        )
    return folder


def config_of(folder: pathlib.Path) -> dict[str, Any]:
    """The model's config."""
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("quantization_config"):
        raise ValueError("source: its weights are packed. Give the model that they came from.")
    return config


def weight_files(folder: pathlib.Path) -> list[pathlib.Path]:
    """The one file of weights, or its shards."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        return [single]
    shards = json.loads(index.read_bytes())["weight_map"].values() if index.is_file() else ()
    return [folder / name for name in sorted(set(shards))]
