"""Renders Agent Lab's page as one HTML file, which either calls the API or embeds a report."""

import base64
import hashlib
import secrets
from html import escape

import msgspec

from ..common.codec import Record
from ..common.messages import Message
from ..dsh.bundle import BUNDLE_ROOT

_MESSAGE_KEY_PREFIX = "$message-"
_MESSAGE_KEY_RANDOM_BYTES = 8


def render_standalone_page(title: str = "Agent Lab", report: Record | None = None) -> str:
    """Return the page with `title`. With `report`, embed it and forbid all requests by Content Security Policy.

    The browser selects a report's language, so each message is embedded as `{KEY: {"en": ..., "zh": ...}}`. The
    element's `data-message-key` attribute is KEY, which is random so that no object in a run's data can contain it.
    """
    script = (BUNDLE_ROOT / "client" / "dist" / "standalone.js").read_text("utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{script_hash}'; style-src 'unsafe-inline'; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )
    if report is None:
        policy, report_element = f"{policy}; connect-src 'self'", ""
    else:
        message_key = _MESSAGE_KEY_PREFIX + secrets.token_hex(_MESSAGE_KEY_RANDOM_BYTES)
        report_element = (
            f'<script type="application/json" id="report" data-message-key="{message_key}">'
            f"{_encode_embedded_json(report, message_key).decode()}</script>"
        )
    return (
        f'<!doctype html><meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
        f'<title>{escape(title)}</title><div id="root"></div>{report_element}<script>{script}</script>\n'
    )


def measure_embedded_size(value: object) -> int:
    """Return the number of bytes that `value` takes in a report, with its messages in both languages."""
    return len(_encode_embedded_json(value, _MESSAGE_KEY_PREFIX + "00" * _MESSAGE_KEY_RANDOM_BYTES))


def _encode_embedded_json(value: object, message_key: str) -> bytes:
    def encode_message(message: object) -> object:
        if not isinstance(message, Message):
            raise TypeError(f"Cannot encode an object of type {type(message).__name__}")
        return {message_key: {"en": message.render("en"), "zh": message.render("zh")}}

    # Without `<`, no text can close the script element.
    return msgspec.json.encode(value, enc_hook=encode_message).replace(b"<", rb"\u003c")
