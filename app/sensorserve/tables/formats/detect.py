"""Opens a file, unpacks it if it is packed, and tells its format from its content."""

import gzip
import io
import re
import zipfile
import zlib
from typing import IO, Literal

from sensorserve.common import host
from sensorserve.tables.errors import TableError

MAX_UNPACKED = 1 << 30
_BYTES_IN_MEMORY = 4  # The least that reading takes, for each byte of the file.
_OLD_EXCEL = re.compile(rb"\x09(?:\x00\x04|[\x02\x04]\x06|\x08[\x08\x10])\x00")
_WORKBOOK_PARTS = {"[Content_Types].xml", "mimetype"}

Format = Literal["text", "workbook", "parquet"]


def unpacked(file: IO[bytes]) -> IO[bytes]:
    """Returns the content of a gzip or a single-file zip, and any other file as it is."""
    file = file if file.seekable() else io.BytesIO(file.read())
    require_memory(_BYTES_IN_MEMORY * file.seek(0, io.SEEK_END))
    start = _start(file)
    try:
        if start.startswith(b"\x1f\x8b"):
            return _read_within_limit(gzip.GzipFile(fileobj=file))
        if start.startswith(b"PK\3\4"):
            with zipfile.ZipFile(file) as archive:
                if _WORKBOOK_PARTS.isdisjoint(archive.namelist()):
                    return _read_within_limit(archive.open(_only_file(archive)))
    except (zipfile.BadZipFile, gzip.BadGzipFile, EOFError, zlib.error, RuntimeError) as error:
        raise TableError(f"it is not a whole, unprotected archive or workbook: {error}") from error
    return file


def format_of(file: IO[bytes]) -> Format:
    start = _start(file)
    if _OLD_EXCEL.match(start):
        raise TableError("it is in an old Excel format, from before Excel 5. Save it as xlsx.")
    if start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        return "workbook"
    return "parquet" if start.startswith(b"PAR1") and b"\0" in start else "text"


def require_memory(size: int) -> None:
    """Refuses in good time, since a failed allocation in Polars ends the process."""
    if size > (limit := host.memory_bytes()):
        raise TableError(
            f"it is too large for the {limit / 1e9:.1f} GB of memory here. "
            "Export a shorter period, or fewer columns."
        )


def _start(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(4096)
    file.seek(0)
    return start


def _only_file(archive: zipfile.ZipFile) -> str:
    names = [n for n in archive.namelist() if not re.search(r"/$|^__MACOSX/|\.DS_Store$", n)]
    if len(names) != 1:
        raise TableError(f"it holds {len(names):,} files, not one. Unpack it, and give its files.")
    if archive.getinfo(names[0]).file_size > MAX_UNPACKED:
        raise _too_large()
    return names[0]


def _read_within_limit(packed: IO[bytes] | gzip.GzipFile) -> IO[bytes]:
    content = io.BytesIO()
    with packed:
        while block := packed.read(1 << 22):
            if content.tell() + len(block) > MAX_UNPACKED:
                raise _too_large()
            require_memory(_BYTES_IN_MEMORY * (content.tell() + len(block)))
            content.write(block)
    return content


def _too_large() -> TableError:
    return TableError(f"it unpacks to over the limit of {MAX_UNPACKED:,} bytes. Unpack it first.")
