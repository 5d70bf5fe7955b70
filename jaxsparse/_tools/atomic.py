"""Writing a file so that its path holds either the old content or all of the new."""

import contextlib
import functools
import os
import pathlib
import secrets
import stat
from typing import BinaryIO


def write_atomically(target: pathlib.Path, data: bytes) -> None:
    """Replaces `target`, and keeps its permissions."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".draft-{secrets.token_hex(8)}")
    old_mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
    mode = 0o666 if old_mode is None else old_mode
    try:
        try:
            _write_then_name(draft, data, mode)
        except (AttributeError, OSError):
            # Only Linux has nameless files, and not on every file system. An error that has
            # another cause, such as a full disk, comes again here.
            with open(draft, "wb", opener=functools.partial(os.open, mode=mode)) as file:
                _write(file, data)
        if old_mode is not None:
            # The umask may have narrowed the mode. Mounted drives may have no modes to set.
            with contextlib.suppress(PermissionError):
                draft.chmod(old_mode)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def _write_then_name(draft: pathlib.Path, data: bytes, mode: int) -> None:
    """The file has no name until it is whole, so a process that is killed leaves nothing."""
    with open(os.open(draft.parent, os.O_TMPFILE | os.O_WRONLY, mode), "wb") as file:
        _write(file, data)
        # Given a `src_dir_fd`, which an absolute path ignores, Python calls `linkat`. Unlike
        # `link`, that follows the entry in /proc to the file.
        os.link(f"/proc/self/fd/{file.fileno()}", draft, src_dir_fd=file.fileno())


def _write(file: BinaryIO, data: bytes) -> None:
    file.write(data)
    file.flush()
    os.fsync(file.fileno())
