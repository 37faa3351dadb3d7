"""SHA-256 digests."""

lazy import hashlib


def compute_hex_digest(data: str | bytes) -> str:
    """Return the SHA-256 of `data` in hexadecimal. A string is hashed as UTF-8."""
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


def compute_digest(data: bytes) -> bytes:
    """Return the SHA-256 of `data`."""
    return hashlib.sha256(data).digest()
