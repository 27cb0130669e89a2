"""`kvell serve`."""

from __future__ import annotations

import re
import socket
import sys
from contextlib import closing
from typing import Annotated

import typer

from kvell.cli.flags import Model
from kvell.engine.options import DEFAULT_MODEL, EngineOptions, format_size
from kvell.errors import OptionError


def serve(
    options: EngineOptions,
    model: Model = DEFAULT_MODEL,
    host: Annotated[str, typer.Option(envvar="KVELL_HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="KVELL_PORT", min=0, max=65535, help="0 takes a free one.")] = 8000,
    served_model_name: Annotated[
        str | None, typer.Option(envvar="KVELL_SERVED_MODEL_NAME", help="The model's name in the API. Default: MODEL.")
    ] = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(envvar="KVELL_API_KEY", help="A key that requests must carry. Repeat it; each is a tenant."),
    ] = None,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    from kvell.cache.disk.folder import Folder
    from kvell.engine.core import Engine

    if not all(re.fullmatch(r"[!-~]+", key) for key in api_key or ()):
        raise OptionError("--api-key must be printable ASCII without spaces, and not empty.")
    # The port comes first, so that a taken one is reported before a long download.
    with _listen(host, port) as listener, closing(Engine(model, options)) as engine:
        from kvell.server import serve as run_server

        facts, name = engine.describe(), served_model_name or model
        address = f"[{host}]" if ":" in host else host
        disk = f"up to {format_size(facts['disk_cache'])} in {Folder(options.cache_dir).cache_dir}"
        print(
            f"Serving {name} at http://{address}:{listener.getsockname()[1]}/v1\n"
            f"  quant {facts['quant']}, {facts['isa']} kernels, threads {facts['threads']}, "
            f"context {facts['max_model_len']} tokens, KV pool {format_size(facts['kv_cache'])}\n"
            f"  disk cache {disk if facts['disk_cache'] else 'off'}, draft {facts['draft']}",
            file=sys.stderr,
        )
        run_server(engine, listener, name, api_key or ())


def _listen(host: str, port: int) -> socket.socket:
    if not host:  # the system would take it for "every interface"
        raise OptionError("--host is empty. Give an address, such as 127.0.0.1 or 0.0.0.0.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).split(" (while")[0]
        raise OptionError(f"Cannot listen on {host}:{port}: {cause}. Choose another --port or --host.") from None
