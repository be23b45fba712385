"""Files too large to hold in memory, plain or gzipped, as pieces of text."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flopcast.base.errors import InputError
from flopcast.io.files import name_of, note_input, read_bytes, require_files, sent_file
from flopcast.io.limits import MAX_GZIP_RATIO, MAX_STREAM_BYTES

BLOCK = 2**16  # characters, at least, in each block but the last
_PIECE = 2**12  # characters; small, since damage to a gzipped file loses the piece that it is in
_GZIP_MARK = b"\x1f\x8b"
_ALWAYS_UNZIPPED = 2**21  # characters, however well they shrink


class TextStream:
    """Blocks that end where a line does, unless it is very long. Bytes that are not text are replaced."""

    def __init__(self, source: str) -> None:
        self.name = name_of(source)
        self.is_cut_short = False  # its compressed data breaks off
        self._blocks = self._read(source)
        self.head = next(self._blocks, "")

    def __iter__(self) -> Iterator[str]:
        yield self.head
        yield from self._blocks

    def _read(self, source: str) -> Iterator[str]:
        pieces, size = [], 0
        try:
            with self._open(source) as file:
                data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MARK) else file
                text = io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]), errors="replace")
                while piece := text.read(_PIECE):
                    self._check_size(size := size + len(piece))
                    if size > _ALWAYS_UNZIPPED and file.seekable() and size > MAX_GZIP_RATIO * file.tell():
                        raise InputError(f"{self.name}: past the limit of {MAX_GZIP_RATIO}:1 for gzip; unzip it.")
                    pieces.append(piece.replace("\xa0", " "))
                    if len(pieces) * _PIECE == BLOCK:
                        yield "".join(pieces) + text.readline(_PIECE)
                        pieces = []
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self.is_cut_short = True
        except InputError:
            raise
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"cannot read {self.name}: {getattr(error, 'strerror', error)}; check the path.") from None
        yield "".join(pieces)

    def _open(self, source: str) -> Any:
        if source == "-" or sent_file(source) is not None:
            return io.BufferedReader(io.BytesIO(read_bytes(source, self.name)))
        require_files(self.name)
        note_input(path := Path(source).expanduser())
        self._check_size(path.stat().st_size)
        return path.open("rb")

    def _check_size(self, size: int) -> None:
        if size > MAX_STREAM_BYTES:
            raise InputError(f"{self.name}: larger than the limit of {MAX_STREAM_BYTES >> 30} GiB; give fewer steps.")
