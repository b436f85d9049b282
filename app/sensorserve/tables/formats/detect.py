"""Decompresses a file, detects its format from its content, and limits the memory it may take."""

import gzip
import io
import re
import zipfile
import zlib
from typing import IO, Literal

from sensorserve.common import host
from sensorserve.tables.errors import TableError

_MAX_UNPACKED = 1 << 30
_MEMORY_PER_BYTE = 4  # The least memory that reading takes, for each byte of the file.
_OLD_EXCEL = re.compile(rb"\x09(?:\x00\x04|[\x02\x04]\x06|\x08[\x08\x10])\x00")
_WORKBOOK_PARTS = {"[Content_Types].xml", "mimetype"}


def decompress(file: IO[bytes]) -> IO[bytes]:
    """Returns the content of a gzip or a single-file zip, and any other file as it is."""
    file = file if file.seekable() else io.BytesIO(file.read())
    require_memory(_MEMORY_PER_BYTE * file.seek(0, io.SEEK_END))
    start = _peek(file)
    try:
        if start.startswith(b"\x1f\x8b"):
            return _read_within_limit(gzip.GzipFile(fileobj=file))
        if start.startswith(b"PK\3\4"):
            with zipfile.ZipFile(file) as archive:
                if _WORKBOOK_PARTS.isdisjoint(archive.namelist()):
                    return _read_within_limit(archive.open(_only_member(archive)))
    except (zipfile.BadZipFile, gzip.BadGzipFile, EOFError, zlib.error, RuntimeError) as error:
        raise TableError(f"it is a damaged or encrypted archive or workbook: {error}") from error
    return file


def detect_format(file: IO[bytes]) -> Literal["text", "workbook", "parquet"]:
    """Returns the file's format, from its first bytes, and rewinds the file."""
    start = _peek(file)
    if _OLD_EXCEL.match(start):
        raise TableError("it is in an old Excel format, from before Excel 5. Save it as xlsx.")
    if start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        return "workbook"
    return "parquet" if start.startswith(b"PAR1") and b"\0" in start else "text"


def require_memory(size: int) -> None:
    """Refuses a file that needs more bytes than there are. Polars would end the process."""
    if size > (limit := host.memory_bytes()):
        raise TableError(
            f"it is too large for the {limit / 1e9:.1f} GB of memory here. "
            "Export a shorter period, or fewer columns."
        )


def _peek(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(4096)
    file.seek(0)
    return start


def _only_member(archive: zipfile.ZipFile) -> str:
    names = [n for n in archive.namelist() if not re.search(r"/$|^__MACOSX/|\.DS_Store$", n)]
    if len(names) != 1:
        raise TableError(f"it holds {len(names):,} files, not one. Unpack it, and give its files.")
    _check_unpacked_size(archive.getinfo(names[0]).file_size)
    return names[0]


def _read_within_limit(packed: IO[bytes] | gzip.GzipFile) -> IO[bytes]:
    content = io.BytesIO()
    with packed:
        while block := packed.read(1 << 22):
            _check_unpacked_size(content.tell() + len(block))
            content.write(block)
    return content


def _check_unpacked_size(size: int) -> None:
    if size > _MAX_UNPACKED:
        raise TableError(
            f"it unpacks to over the limit of {_MAX_UNPACKED:,} bytes. Unpack it first."
        )
    require_memory(_MEMORY_PER_BYTE * size)
