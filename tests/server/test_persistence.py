"""The disk tier under real servers: restarts, kills, shared folders and disks that refuse."""

import fcntl
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from tests.support.server import KVELL, Server


def prompt(seed, length=200):
    return random.Random(seed).choices(range(3, 300), k=length)


def ask(server, tokens, key=None, **fields):
    """The answer's bits, and what the cache did."""
    body = {"prompt": tokens, "max_tokens": 8, "temperature": 0, "logprobs": 1, "ignore_eos": True, **fields}
    headers = {"authorization": f"Bearer {key}"} if key else {}
    reply = server.http.post("/v1/completions", json=body, headers=headers).raise_for_status().json()
    return reply["choices"][0]["logprobs"]["token_logprobs"], reply["usage"]["prompt_tokens_details"]


def cache(command, server, *flags):
    arguments = [*KVELL, "cache", command, "--cache-dir", server.cache_dir, *flags]
    return subprocess.run(arguments, capture_output=True, text=True, check=False)


def wait_for_pages(folder, count):
    deadline = time.monotonic() + 60
    while len(list(folder.rglob("*.kv"))) < count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_restart_keeps_every_page(tiny_model, how):
    with Server(model=tiny_model) as server:
        cold, details = ask(server, prompt(1))
        assert details["cache_miss"] == {"reason": "new", "at_token": 0}
        server.stop(how)
        report = cache("verify", server).stdout
        assert report == "1 files of packed weights sound, 0 damaged\n6 pages sound, 0 damaged\n"
        server.start()
        tiers = {"device": 0, "host": 0, "disk": 192, "peer": 0}
        assert ask(server, prompt(1)) == (cold, {"cached_tokens": 192, "cached_by_tier": tiers, "cache_miss": None})
        assert 'tier="disk"} 192.0' in server.http.get("/metrics").text
        assert server.metric("kvell:cache_used_bytes") > 2 * 6 * 8192


def test_a_kill_at_any_moment_leaves_a_usable_cache(tiny_model):
    answers, rng = {}, random.Random(0)

    def flood(server):
        with suppress(httpx.TransportError, RuntimeError):
            while True:
                answers[len(answers)] = ask(server, prompt(len(answers), 900))[0]

    with Server("--disk-cache", "2MiB", model=tiny_model) as server:
        for _ in range(4):
            client = threading.Thread(target=flood, args=[server])
            client.start()
            wait_for_pages(server.cache_dir, 60)
            time.sleep(rng.uniform(0.05, 0.3))
            server.process.kill()
            client.join()
            server.stop()
            assert cache("verify", server).returncode == 0
            server.start()
        assert sum(path.stat().st_size for path in server.cache_dir.rglob("*.kv")) <= 2 * 2**20
        with Server("--cache-dir", server.cache_dir, model=tiny_model) as roomy:
            again = [ask(roomy, prompt(seed, 900)) for seed in answers]
    assert [bits for bits, _ in again] == list(answers.values())
    assert any(details["cached_by_tier"]["disk"] for _, details in again)


def test_two_servers_share_a_folder_and_survive_its_clearing(tiny_model):
    small = ("--kv-cache", "64KiB")
    with Server(*small, model=tiny_model) as a, Server(*small, "--cache-dir", a.cache_dir, model=tiny_model) as b:
        cold, _ = ask(a, prompt(1))
        wait_for_pages(a.cache_dir, 6)
        bits, details = ask(b, prompt(1))
        assert bits == cold and details["cached_by_tier"]["disk"] == 192
        for seed in (2, 2, 3, 3):
            ask(a, prompt(seed))
        wait_for_pages(a.cache_dir, 18)
        listing = cache("ls", a).stdout
        assert str(tiny_model) in listing and "int8" in listing and "18 pages" in listing
        assert "Removed 18 pages" in cache("clear", a).stdout
        bits, details = ask(a, prompt(1))
        assert bits == cold and details["cache_miss"]["reason"] == "evicted"
        assert a.http.get("/health").status_code == 200


def test_verify_names_damage_and_repairs_it(tiny_model):
    with Server(model=tiny_model) as server:
        ask(server, prompt(1))
        server.stop()
        os.truncate(page := next(server.cache_dir.rglob("*.kv")), 1000)
        done = cache("verify", server)
        assert done.returncode == 1 and f"{page}: wrong length" in done.stdout
        assert cache("verify", server, "--repair").returncode == cache("verify", server).returncode == 0


def after_mounting(how, folder):
    """A launcher for a command that sees `folder` mounted so."""
    launcher = ["unshare", "-rm", "sh", "-c", f'mount {how} "$0" && exec "$@"', str(folder)]
    if sys.platform != "linux" or not shutil.which("unshare") or subprocess.run([*launcher, "true"]).returncode:
        pytest.skip("cannot mount a file system here")
    return launcher


def test_a_reset_that_cannot_remove_the_pages_is_an_error(tiny_model, tmp_path):
    mount = after_mounting('--bind -o ro "$0"', tmp_path)
    with Server("--cache-dir", tmp_path, model=tiny_model) as server:
        ask(server, prompt(1))
    with Server("--cache-dir", tmp_path, model=tiny_model, launcher=mount) as server:
        assert server.http.post("/reset_prefix_cache").is_server_error
        assert "Read-only file system" in server.log() and "Traceback" not in server.log()
        assert ask(server, prompt(1))[1]["cached_by_tier"]["disk"] == 192


def test_a_lock_that_another_process_holds_stops_neither_answers_nor_the_end(tiny_model):
    with Server(model=tiny_model) as server, ThreadPoolExecutor(40) as clients:
        cold, _ = ask(server, prompt(1))
        wait_for_pages(server.cache_dir, 6)
        with (server.cache_dir / "pages/kvell-ledger").open() as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            ask(server, prompt(2))  # so the writer meets the lock too
            resets = [clients.submit(server.http.post, "/reset_prefix_cache") for _ in range(40)]
            assert ask(server, prompt(1))[0] == cold
            assert all(reset.result().is_server_error for reset in resets)
            refusal = cache("clear", server)
            assert refusal.returncode and "another process holds the lock" in refusal.stderr
            server.stop()
            assert server.process.returncode == 0 and "Traceback" not in server.log()
            server.start()
            ask(server, prompt(3))
            server.stop()  # while its writer waits
            assert server.process.returncode == 0


@pytest.mark.parametrize("options", ["size=40k", "ro"], ids=["full", "read-only"])
def test_a_disk_that_refuses_gives_one_warning(tiny_model, tmp_path, options):
    mount = after_mounting(f"-t tmpfs -o {options} none", tmp_path)
    with Server("--cache-dir", tmp_path, model=tiny_model, launcher=mount) as server:
        for seed in range(4):
            assert ask(server, prompt(seed))[0] == ask(server, prompt(seed))[0]
        server.stop()
        assert server.process.returncode == 0
        assert server.log().count("cannot be written") == 1 and "Traceback" not in server.log()


def test_a_file_in_the_folder_s_place_gives_one_warning(tiny_model, tmp_path):
    (taken := tmp_path / "file").touch()
    with Server("--cache-dir", taken, model=tiny_model) as server:
        assert ask(server, prompt(1))[0] == ask(server, prompt(1))[0]
        server.stop()
        assert server.log().count("cannot be written") == 1 and "Traceback" not in server.log()


def test_each_key_is_a_tenant(tiny_model):
    with Server("--api-key", "first", "--api-key", "second", model=tiny_model) as server:
        for headers in ({}, {"authorization": "Bearer third"}, {"authorization": "first"}, {"x-api-key": b"\xe9"}):
            for method, path in (("POST", "/v1/completions"), ("GET", "/v1/models"), ("POST", "/reset_prefix_cache")):
                reply = server.http.request(method, path, headers=headers, json={"prompt": "a"})
                assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")

        cold = ask(server, prompt(1), "first")
        assert ask(server, prompt(1), "second") == cold
        server.http.post("/reset_prefix_cache", headers={"x-api-key": "second"}).raise_for_status()
        server.stop()
        server.start()
        assert ask(server, prompt(1), "second") == cold
        assert ask(server, prompt(1), "first")[1]["cached_tokens"] == 192
        stored = b"".join(path.read_bytes() for path in server.cache_dir.rglob("*") if path.is_file())
        assert b"second" not in stored and "second" not in server.log()
