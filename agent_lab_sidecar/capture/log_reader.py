"""Streams the lines of an uncompressed or zstd-compressed log, within a size limit."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from io import BytesIO
from itertools import chain
from typing import BinaryIO

# compression.zstd needs a new decompressor for each frame, which takes three times as long on DSH's small frames.
from zstandard import ZstdDecompressor, ZstdError

from ..common.errors import InvalidInputError, LimitExceededError
from ..common.messages import Message
from ..common.text import add_label
from .errors import build_input_error

MIB = 2**20
MAX_LOG_BYTES = 4096 * MIB
_MAX_LINE_BYTES = 256 * MIB
_MIN_LINE_COST_BYTES = 64
"""The minimum that a line counts against the size limit, because parsing time also grows with the line count."""
_CHUNK_BYTES = 2**18
_COMPRESSED_CHUNK_BYTES = 1024
"""The only bound on the output of one `decompress` call, which is at most 32,768 times this size."""
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ERROR_CODES_BY_SIGNATURE = {
    (b"\xff\xfe", b"\xfe\xff"): "capture.utf16-file",
    (b"PK\x03\x04", b"\x1f\x8b"): "capture.archive-file",
}


def read_lines(file: BinaryIO, source: str, max_bytes: int = MAX_LOG_BYTES) -> Iterator[bytes]:
    """Return an iterator over the lines of `file`, which `source` names in errors.

    The iterator raises LimitExceededError beyond `max_bytes` of decompressed data, and EOFError after the last complete
    line if the final zstd frame is truncated.
    """
    magic = file.read(4)
    file.seek(0)
    for signatures, code in _ERROR_CODES_BY_SIGNATURE.items():
        if magic.startswith(signatures):
            raise build_input_error(source, Message(code))
    chunks = _decompress_chunks(file, source) if magic == _ZSTD_MAGIC else iter(partial(file.read, _CHUNK_BYTES), b"")
    return chain.from_iterable(_split_lines(chunks, source, max_bytes))


def _split_lines(chunks: Iterator[bytes], source: str, max_bytes: int) -> Iterator[list[bytes]]:
    partial_line = bytearray()
    total_bytes = 0
    for chunk in chunks:
        lines = BytesIO(chunk).readlines()  # Three times as fast as `split`.
        total_bytes += max(len(chunk), _MIN_LINE_COST_BYTES * len(lines))
        if total_bytes > max_bytes:
            raise LimitExceededError(add_label(source, Message("capture.log-too-large", max_mib=max_bytes // MIB)))
        remainder = b"" if chunk.endswith(b"\n") else lines.pop()
        partial_line += lines[0] if lines else remainder
        if len(partial_line) > _MAX_LINE_BYTES:
            message = Message("capture.line-too-long", max_mib=_MAX_LINE_BYTES // MIB)
            raise LimitExceededError(add_label(source, message))
        if lines:
            lines[0], partial_line = bytes(partial_line), bytearray(remainder)
            yield lines
    yield [bytes(partial_line)]


def _decompress_chunks(file: BinaryIO, source: str) -> Iterator[bytes]:
    """Yield the decompressed data. DSH writes many small frames, so they share one decompressor and one buffer."""
    decompressor = ZstdDecompressor()
    frame, buffer = None, bytearray()
    frame_offset = bytes_read = 0
    try:
        while data := file.read(_COMPRESSED_CHUNK_BYTES):
            bytes_read += len(data)
            while data:
                frame = frame or decompressor.decompressobj()
                buffer += frame.decompress(data)
                data = frame.unused_data
                if frame.eof:
                    frame, frame_offset = None, bytes_read - len(data)
                if len(buffer) >= _CHUNK_BYTES:
                    yield from _drain_buffer(buffer)
    except ZstdError:
        yield from _drain_buffer(buffer)
        raise _build_frame_error(source, frame_offset) from None
    yield from _drain_buffer(buffer)
    if frame:
        if _has_complete_frame_after(file, frame_offset):
            raise _build_frame_error(source, frame_offset)
        raise EOFError


def _drain_buffer(buffer: bytearray) -> Iterator[bytes]:
    yield from iter(partial(BytesIO(buffer).read, _CHUNK_BYTES), b"")
    buffer.clear()


def _build_frame_error(source: str, offset: int) -> InvalidInputError:
    return build_input_error(source, Message("capture.corrupt-frame", offset=offset))


def _has_complete_frame_after(file: BinaryIO, offset: int) -> bool:
    """Return whether a valid frame starts after `offset`.

    A corrupt block length makes a frame consume up to 128 KiB of the following frames, which looks like truncation.
    """
    file.seek(max(offset + 1, file.tell() - _CHUNK_BYTES))
    decompressor = ZstdDecompressor()
    for remainder in file.read().split(_ZSTD_MAGIC)[1:]:
        data, frame, size = _ZSTD_MAGIC + remainder, decompressor.decompressobj(), 0
        with suppress(ZstdError):
            while data and size < 4 * _CHUNK_BYTES:
                size += len(frame.decompress(data[:_COMPRESSED_CHUNK_BYTES]))
                if frame.eof:
                    return True
                data = data[_COMPRESSED_CHUNK_BYTES:]
    return False
