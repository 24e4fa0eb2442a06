"""Checks a checkpoint's files against its manifest."""

import zlib
from pathlib import Path

from burnish import _engine


def damage(checkpoint: Path) -> str | None:
    """Says what is wrong, or returns None if each file is as it was written."""
    try:
        _engine.verify_checkpoint(str(checkpoint))
    except _engine.Error as error:
        return str(error)
    return None


def file_checksum(file: Path) -> int:
    """The `crc32` of a file's entry in a manifest."""
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum
