"""Paths as users write them."""

import os
import pathlib
import re
from typing import Any


def local_path(key: str, path: Any) -> pathlib.Path:
    """`path`, with `~` expanded. A URL is refused, since it would name an odd local folder."""
    text = os.fspath(path)
    # `pathlib` has turned gs://bucket into gs:/bucket. A drive has one letter.
    if re.match(r"[A-Za-z][\w+.-]+:/", text):
        raise ValueError(
            f"{key}: {text!r} is a URL, but this must be a local path. Use a local file and "
            "copy it, or mount the bucket."
        )
    return pathlib.Path(text).expanduser()
