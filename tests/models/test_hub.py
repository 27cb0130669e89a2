"""`find_model` in a fresh process, with the real Hub client, against a local stand-in for the Hub."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import pytest

from kvell.models import find_model, load_model
from tests.models.folders import INDEX, contents, edit_json, refusal, split_into_shards

MODEL, COMMIT = "owner/tiny", "c0ffee" + "0" * 34
FIND = """
import sys
from kvell.errors import ModelError
from kvell.models import find_model
try:
    print(find_model(sys.argv[1]))
except ModelError as error:
    print(error)
print("huggingface_hub" in sys.modules)
"""


class Hub(ThreadingHTTPServer):
    """Serves one folder as MODEL."""

    def __init__(self, folder: Path, home: Path) -> None:
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.folder, self.home = folder, home
        self.sent: list[str] = []
        self.ranges: dict[str, int] = {}  # by file: the most bytes asked for
        self.obeys_ranges = True
        self.faults: dict[str, tuple[int, str]] = {}  # by file: the status, and the Hub's error code

    def find(self, name: str = MODEL, **variables: str) -> tuple[str, bool]:
        """The folder or the error, and whether the Hub client was imported."""
        result, imported = self.run("-c", FIND, name, **variables).splitlines()
        return result, imported == "True"

    def inspect(self) -> dict[str, Any]:
        return dict(json.loads(self.run("-m", "kvell", "inspect", MODEL, "--json")))

    def run(self, *arguments: str, **variables: str) -> str:
        self.sent.clear()
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_HOME": str(self.home), "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"} | variables
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, text=True, timeout=120, check=False
        ).stdout


class HubHandler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        folder = self.server.folder
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        route = unquote(urlsplit(self.path).path)
        file = route.partition("/resolve/")[2].partition("/")[2]
        if route.startswith(f"/api/models/{MODEL}/tree/"):
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": name} for name in files]
            self.reply(200, json.dumps(listing).encode())
        elif not route.startswith(f"/{MODEL}/resolve/"):
            self.reply(401, error="RepoNotFound")
        elif file in self.server.faults or file not in files:
            status, error = self.server.faults.get(file, (404, "EntryNotFound"))
            self.reply(status, error=error)
        elif self.server.obeys_ranges and (wanted := self.headers.get("Range", "")).startswith("bytes=0-"):
            self.server.ranges[file] = size = int(wanted.removeprefix("bytes=0-")) + 1
            self.reply(206, files[file][:size])
        else:
            if self.command == "GET":
                self.server.sent.append(file)
            self.reply(200, files[file])

    do_HEAD = do_GET

    def reply(self, status: int, body: bytes = b"", error: str = "") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header(*(("X-Error-Code", error) if error else ("X-Repo-Commit", COMMIT)))
        if status == 403:
            self.send_header("X-Error-Message", "Enable gated repositories in your fine-grained token's settings.")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments: object) -> None:
        """Keeps the test's output quiet."""


@pytest.fixture
def hub(folder: Path, tmp_path: Path) -> Iterator[Hub]:
    with Hub(folder, tmp_path / "home") as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_download_takes_what_is_needed_resumes_and_is_then_used_without_the_client(hub: Hub) -> None:
    first, second, third = (shard.name for shard in split_into_shards(hub.folder))
    for file in ["chat_template.jinja", "pytorch_model.bin", "consolidated.safetensors", "modeling_tiny.py"]:
        (hub.folder / file).write_text(file)

    hub.faults[second] = 400, "BadRequest"
    assert "HTTP 400" in hub.find()[0]
    assert hub.sent == ["config.json", INDEX, "chat_template.jinja", "tokenizer.json", "tokenizer_config.json", first]

    hub.faults.clear()
    found, _ = hub.find()
    assert hub.sent == [second, third]
    assert contents(load_model(found).program) == contents(load_model(hub.folder).program)
    assert hub.find() == (found, False)


def test_a_cached_copy_that_lacks_a_listed_file_is_completed(hub: Hub) -> None:
    found, _ = hub.find()
    (hub.folder / "chat_template.jinja").write_text("{{ messages }}")
    listing = Path(found).parents[1] / "trees" / f"{COMMIT}.json"
    listing.parent.mkdir(exist_ok=True)
    listing.write_text(json.dumps({"files": {path.name: {} for path in hub.folder.iterdir()}}))
    assert hub.find()[0] == found
    assert hub.sent == ["chat_template.jinja"]


def test_an_unsupported_architecture_costs_only_its_config(hub: Hub) -> None:
    edit_json(hub.folder / "config.json", model_type="gpt2")
    assert '"gpt2" is not supported' in hub.find()[0]
    assert hub.sent == ["config.json"]


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_repository_that_lacks_a_file(hub: Hub, file: str) -> None:
    (hub.folder / file).unlink()
    assert f"has no {file}" in hub.find()[0]
    assert set(hub.sent) <= {"config.json"}


def test_unknown_and_gated_models(hub: Hub) -> None:
    assert "check the spelling" in hub.find("owner/other")[0]
    hub.faults["config.json"] = 403, "GatedRepo"
    assert "accept its licence" in hub.find()[0]


def test_a_token_that_may_not_read_the_model_gets_the_hubs_reason(hub: Hub) -> None:
    for file in ("config.json", "model.safetensors"):
        hub.faults = {file: (403, "")}
        assert "fine-grained token's settings" in hub.find()[0]


def test_shards_without_an_index_and_a_fine_tunes_small_files(hub: Hub) -> None:
    split_into_shards(hub.folder)
    (hub.folder / INDEX).unlink()
    expected = contents(load_model(hub.folder).program)
    for file in ("adapter_config.json", "added_tokens.json"):
        (hub.folder / file).write_text("{}")
    found = Path(hub.find()[0])
    assert (found / "added_tokens.json").exists() and "remove adapter_config.json" in refusal(found)
    (found / "adapter_config.json").unlink()
    assert hub.find() == (str(found), False)
    assert contents(load_model(found).program) == expected


def test_a_repository_with_only_an_adapter(hub: Hub) -> None:
    (hub.folder / "config.json").rename(hub.folder / "adapter_config.json")
    assert "only an adapter" in hub.find()[0]


def test_no_network(hub: Hub) -> None:
    assert "HF_HUB_OFFLINE is set" in hub.find(HF_HUB_OFFLINE="1")[0]
    with socket.socket() as refusing:  # bound, so that the port stays ours, but not listening
        refusing.bind(("127.0.0.1", 0))
        assert "check the network" in hub.find(HF_ENDPOINT=f"http://127.0.0.1:{refusing.getsockname()[1]}")[0]


def test_a_cache_that_cannot_be_written(hub: Hub) -> None:
    hub.home.write_text("a file in the folder's place")
    assert "set HF_HOME" in hub.find()[0]


def test_inspecting_fetches_the_headers_and_no_weights(hub: Hub) -> None:
    shards = split_into_shards(hub.folder)
    report = hub.inspect()
    assert report["loads"] and report["weights_checked"] and report["tool_format"] == "hermes"
    assert report["download_bytes"] == sum(shard.stat().st_size for shard in shards)
    assert set(hub.sent) == {"config.json", "tokenizer_config.json", INDEX}
    assert hub.ranges == {shard.name: 8 + int.from_bytes(shard.read_bytes()[:8], "little") for shard in shards}
    assert contents(load_model(hub.find()[0]).program) == contents(load_model(hub.folder).program)


def test_inspecting_finds_a_truncated_file_through_a_mirror_without_ranges(hub: Hub) -> None:
    hub.obeys_ranges, weights = False, hub.folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    (problem,) = hub.inspect()["problems"]
    assert problem.startswith(f"{MODEL}/model.safetensors is truncated")


def test_inspecting_a_repository_gives_both_problems_and_the_sizes(hub: Hub) -> None:
    edit_json(hub.folder / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    (hub.folder / "tokenizer.json").rename(hub.folder / "tiktoken.model")
    report = hub.inspect()
    weights, tokenizer = report["problems"]
    assert weights.startswith(f"{MODEL}/config.json") and "bitsandbytes" in weights and "tiktoken.model" in tokenizer
    assert report["sizes"]["kv_bytes_per_token"] == 256


def test_inspecting_weights_that_may_not_be_read(hub: Hub) -> None:
    hub.faults["model.safetensors"] = 403, ""
    report = hub.inspect()
    assert "HF_TOKEN" in report["problems"][0] and report["sizes"]


def test_local_names(folder: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("HOME", str(folder.parent))
    assert find_model(str(folder)) == find_model("~/model") == folder
    assert "is a file" in refusal(str(folder / "model.safetensors"), find_model)
    assert "is empty" in refusal("", find_model)
    for name in ["./absent", str(folder / "absent"), "a/b/c", "two\nlines"]:
        assert "neither a folder nor a Hub id" in refusal(name, find_model)
