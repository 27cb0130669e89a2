"""What the commands that answer HTTP share: their flags, the checks on them, and the socket."""

from __future__ import annotations

import re
import socket
from typing import Annotated

import typer

from kvell.errors import OptionError

Host = Annotated[str, typer.Option(envvar="KVELL_HOST", help="The address to listen on.")]
Port = Annotated[int, typer.Option(envvar="KVELL_PORT", min=0, max=65535, help="0 takes a free one.")]
ServedModelName = Annotated[
    str | None, typer.Option(envvar="KVELL_SERVED_MODEL_NAME", help="The model's name in the API. Default: MODEL.")
]
ApiKeys = Annotated[
    list[str] | None,
    typer.Option(envvar="KVELL_API_KEY", help="A key that requests must carry. Repeat it; each is a tenant."),
]


def check_api_keys(keys: list[str] | None) -> None:
    if not all(re.fullmatch(r"[!-~]+", key) for key in keys or ()):
        raise OptionError("--api-key must be printable ASCII without spaces, and not empty.")


def listen(host: str, port: int) -> socket.socket:
    if not host:  # the system would take it for "every interface"
        raise OptionError("--host is empty. Give an address, such as 127.0.0.1 or 0.0.0.0.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).split(" (while")[0]
        raise OptionError(f"Cannot listen on {host}:{port}: {cause}. Choose another --port or --host.") from None
