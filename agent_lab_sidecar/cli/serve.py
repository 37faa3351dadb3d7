"""agent-lab serve and agent-lab token"""

import anyio
import click

from ..common.messages import Message
from ..server.tokens import generate_token, grant_token, revoke_tokens
from ..store.store import Store
from .output import json_option, print_json, print_text
from .signals import catch_stop_signals
lazy from ..server.app import open_listener, run_server
lazy from ..service.lab import open_server_lab


@click.command("serve")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="PORT", help="On 127.0.0.1. Any free one by default."
)
def serve_command(port: int) -> None:
    """Serve the API and the page without DSH. Everything works except recording sessions and running trials."""

    async def serve_until_stopped() -> None:
        token = generate_token()
        with catch_stop_signals() as stop_requested:
            async with open_server_lab(Store()) as lab, run_server(lab, open_listener(port), token) as origin:
                print_text(f"{origin}/agent-lab/?token={token}")
                await stop_requested.wait()

    anyio.run(serve_until_stopped)


@click.command("token")
@click.option("--revoke-all", is_flag=True, help="Revoke every token that this command has printed.")
@json_option
def token_command(revoke_all: bool, as_json: bool) -> None:
    """Print a new API token that may write. Only its hash is stored."""
    if revoke_all:
        count = revoke_tokens(Store())
        return print_json({"revoked": count}) if as_json else print_text(Message("server.revoked", token_count=count))
    token = grant_token(Store())
    return print_json({"token": token}) if as_json else print_text(token)
