"""`kvell serve`."""

from __future__ import annotations

import re
import sys
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from kvell.cli.flags import Model
from kvell.cli.listening import ApiKeys, Host, Port, ServedModelName, check_api_keys, listen
from kvell.engine.options import DEFAULT_MODEL, EngineOptions, format_size
from kvell.errors import OptionError

if TYPE_CHECKING:
    from kvell.engine.core import Engine


def serve(
    options: EngineOptions,
    model: Model = DEFAULT_MODEL,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    served_model_name: ServedModelName = None,
    api_key: ApiKeys = None,
    allowed_origins: Annotated[
        list[str] | None,
        typer.Option(
            envvar="KVELL_ALLOWED_ORIGINS", help="Web pages that may call the server, such as http://localhost:3000."
        ),
    ] = None,
    kv_events: Annotated[
        str,
        typer.Option(
            envvar="KVELL_KV_EVENTS", help="Tell routers what is cached, prompts included: off, on, or a ZMQ address."
        ),
    ] = "off",
) -> None:
    """Serve a model over OpenAI's and Anthropic's HTTP APIs."""
    from kvell.engine.core import Engine

    check_api_keys(api_key)
    origins = _origins(allowed_origins or [])
    # The port comes first, so that a taken one is reported before a long download.
    with listen(host, port) as listener, closing(Engine(model, options)) as engine:
        from kvell.server import Cluster, ServerSettings
        from kvell.server import serve as run_server

        address, port = listener.getsockname()[:2]
        name = served_model_name or model
        settings = ServerSettings(
            name=name, host=address, port=port, api_keys=api_key or (), allowed_origins=origins, kv_events=kv_events
        )
        with closing(Cluster(engine, settings)) as cluster:
            print(f"Serving {name} at http://{settings.authority(port)}/v1\n{_summary(engine)}", file=sys.stderr)
            run_server(engine, listener, cluster, settings)


def _origins(given: list[str]) -> list[str]:
    """As a browser would send them. They may be separated by commas, or be a JSON list, as vLLM takes them."""
    origins = []
    for text in re.findall(r'[^\s,"]+', " ".join(re.sub(r"^\[(.*)\]$", r"\1", value.strip()) for value in given)):
        origin = text.lower().removesuffix("/")
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*?#@]+", origin):
            raise OptionError(f"--allowed-origins takes * or origins such as http://localhost:3000, not {text!r}.")
        origins.append(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin))
    return origins


def _summary(engine: Engine) -> str:
    from kvell.cache.disk.folder import Folder

    facts = engine.describe()
    disk = f"up to {format_size(facts['disk_cache'])} in {Folder(engine.options.cache_dir).cache_dir}"
    host = f"host cache up to {format_size(facts['host_cache'])}, " if facts["host_cache"] else ""
    inexact = "\n  answers can vary with load on this device; kvell verify shows how much"
    return (
        f"  {engine.headline}, context {facts['max_model_len']} tokens, KV pool {format_size(facts['kv_cache'])}\n"
        f"  {host}disk cache {disk if facts['disk_cache'] else 'off'}, draft {facts['draft']}"
        f"{'' if facts['device'] == 'cpu' else inexact}"
    )
