"""The disk tier, on real files."""

import errno
import fcntl
import os
import shutil
import stat
import subprocess
import sys
import time
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvell.cache.disk import page_file, upkeep
from kvell.cache.disk.folder import Folder
from kvell.cache.disk.store import DiskTier
from kvell.cache.keys import Label, page_key, root_key, space_of
from kvell.cache.tier import DamagedPageError
from kvell.errors import CacheError
from tests.support.runner import PAGE_BYTES, Runner

PROMPT = list(range(13))
DATA = np.arange(PAGE_BYTES, dtype=np.uint8)
FILE_BYTES = 80 + PAGE_BYTES + 16 + 16


def tier(folder, capacity=2**20, budget=2**30):
    return DiskTier(Folder(folder), capacity, budget, PAGE_BYTES, {"model": "m"})


def label(number):
    tokens = np.full(4, number, np.int32).tobytes()
    return Label(page_key(root_key("model"), tokens), root_key("model"), 0, tokens)


def ask(folder, prompt=PROMPT, **options):
    runner = Runner(tiers=[tier(folder, **options)])
    reuse = runner.ask(prompt)
    runner.cache.close()
    return reuse


def files(folder):
    """Page files, the latest stamp first. For one prompt, that is in order of position."""
    return sorted(folder.rglob("*.kv"), key=lambda path: -path.lstat().st_mtime_ns)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


FAULTS = {
    "flipped": lambda path, other: flip(path, 85),
    "truncated": lambda path, other: os.truncate(path, 90),
    "empty": lambda path, other: os.truncate(path, 0),
    "extended": lambda path, other: path.write_bytes(path.read_bytes() + b"\n"),
    "huge": lambda path, other: os.truncate(path, 2**36),
    "foreign": lambda path, other: path.write_text("dear diary"),
    "another page": lambda path, other: shutil.copy(other, path),
    "pipe": lambda path, other: (path.unlink(), os.mkfifo(path)),
    "link": lambda path, other: (path.unlink(), path.symlink_to(other)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_a_miss_and_is_replaced(tmp_path, fault):
    ask(tmp_path)
    first, second, third = files(tmp_path)
    FAULTS[fault](second, first), FAULTS[fault](third, first)
    assert sum(finding.fault is not None for finding in upkeep.check(Folder(tmp_path))) == 2
    reuse = ask(tmp_path)
    assert (reuse.tokens, reuse.miss.reason, reuse.miss.at_token) == (4, "damaged", 4)
    assert ask(tmp_path).by_tier["disk"] == 12


def test_a_newer_format_is_a_miss_and_is_left_alone(tmp_path):
    ask(tmp_path)
    path = files(tmp_path)[1]
    flip(path, 9)
    newer = path.read_bytes()
    assert ask(tmp_path).tokens == 4
    assert path.read_bytes() == newer
    assert [finding.path for finding in upkeep.check(Folder(tmp_path)) if finding.newer] == [path]


def test_a_folder_in_a_page_s_place_is_a_miss(tmp_path):
    ask(tmp_path)
    (path := files(tmp_path)[1]).unlink()
    path.mkdir()
    assert ask(tmp_path).tokens == 4


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENFILE, errno.ENOMEM], ids=errno.errorcode.get)
def test_running_out_of_descriptors_or_memory_is_a_miss_that_removes_nothing(tmp_path, monkeypatch, code):
    server, dropped = tier(tmp_path), []
    server.on_drop = dropped.append
    assert server.store(label(1), 1, DATA)
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", Mock(side_effect=OSError(code, os.strerror(code))))
        assert not list(server.fetch([label(1).key]))
    assert not dropped and len(list(server.fetch([label(1).key]))) == 1


@given(st.integers(0, FILE_BYTES - 1), st.integers(1, 255))
def test_no_changed_byte_goes_unnoticed(tmp_path_factory, at, change):
    path = tmp_path_factory.getbasetemp() / "page.kv"
    page_file.write(path, label(1), 1, DATA)
    page_file.read(path, label(1).key)
    assert page_file.read_label(path, label(1).key) == label(1)
    data = bytearray(path.read_bytes())
    data[at] ^= change
    path.write_bytes(data)
    with pytest.raises(DamagedPageError):
        page_file.read(path, label(1).key, np.empty(PAGE_BYTES, np.uint8))


def test_a_folder_that_is_deleted_in_use_comes_back(tmp_path, caplog):
    runner = Runner(pages=4, tiers=[tier(tmp_path / "cache")])
    runner.ask(PROMPT), runner.ask([9] * 13)
    shutil.rmtree(tmp_path / "cache")
    assert runner.ask(PROMPT).miss.reason == "evicted"
    assert len(files(tmp_path)) == 3 and not caplog.records


@pytest.mark.parametrize("ledger", [None, b"", b"\xff" * 32, b"text" * 99])
def test_two_servers_keep_one_cap_whatever_became_of_the_ledger(tmp_path, ledger):
    servers = [tier(tmp_path, 10 * FILE_BYTES) for _ in range(2)]
    for number in range(60):
        assert servers[number % 3 % 2].store(label(number), number + 1, DATA)
        assert len(files(tmp_path)) <= 10
        if ledger is not None and number % 7 == 0:
            (tmp_path / "pages/kvell-ledger").write_bytes(ledger)
    assert len(files(tmp_path)) >= 9
    assert list(servers[0].fetch([label(59).key]))


def test_a_lower_cap_takes_effect_at_the_first_write(tmp_path):
    ask(tmp_path, list(range(41)))
    ask(tmp_path, [9] * 5, capacity=3 * FILE_BYTES)
    assert len(files(tmp_path)) == 3


def test_the_write_budget_outlives_a_restart_and_renews_each_day(tmp_path, caplog, monkeypatch):
    for start in (0, 3):
        server = tier(tmp_path, budget=4 * FILE_BYTES)
        stored = [server.store(label(number), 1, DATA) for number in range(start, start + 3)]
    assert stored == [True, False, False]
    assert len(caplog.records) == 1 and "--disk-write-budget" in caplog.text
    tomorrow = time.time() + 86400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert server.store(label(9), 1, DATA)


def test_only_our_own_files_are_ever_removed(tmp_path):
    ask(tmp_path)
    space = files(tmp_path)[0].parent
    theirs = [tmp_path / "notes.txt", tmp_path / "pages/notes.kv", space / "notes.kv"]
    abandoned = space / f"{'0' * 32}.abc.partial"
    for path in (*theirs, abandoned):
        path.write_text("mine")
    ask(tmp_path, [9] * 13, capacity=2 * FILE_BYTES)
    assert not abandoned.exists()
    Folder(tmp_path).remove_space(bytes.fromhex(space.name))
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == {*theirs, tmp_path / "pages/kvell-ledger"}


def test_nobody_else_may_read_the_cache(tmp_path):
    ask(folder := tmp_path / "new")
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))} == {0o700, 0o600}


def test_a_lost_label_comes_back(tmp_path):
    ask(tmp_path)
    next(tmp_path.rglob("about.json")).unlink()
    ask(tmp_path, [9] * 5)
    assert [summary.about for summary in upkeep.summarise(Folder(tmp_path))] == [{"model": "m"}]


def test_a_held_lock_is_waited_for_once_and_writing_resumes_after_it(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("kvell.cache.disk.folder.LOCK_SECONDS", 0.05)
    monkeypatch.setattr("kvell.cache.disk.store.RETRY_SECONDS", 0)
    server, space = tier(tmp_path), space_of(label(1).key)
    assert server.store(label(1), 1, DATA)
    with (tmp_path / "pages/kvell-ledger").open() as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        assert not server.store(label(2), 2, DATA)
        monkeypatch.setattr("kvell.cache.disk.folder.LOCK_SECONDS", 10**6)
        with pytest.raises(CacheError, match="another process holds the lock"):
            server.forget(space)
        assert len(list(server.fetch([label(1).key]))) == 1
    assert len(caplog.records) == 1 and "kvell-ledger" in caplog.text
    assert server.store(label(2), 2, DATA)
    server.forget(space)
    assert not files(tmp_path) and server.used == 0


def test_a_child_that_inherits_the_ledger_does_not_keep_its_lock(tmp_path, monkeypatch):
    server, flock = tier(tmp_path), Mock(wraps=fcntl.flock)
    monkeypatch.setattr(fcntl, "flock", flock)
    with Folder(tmp_path).ledger():
        child = subprocess.Popen(
            [sys.executable, "-c", "input()"], stdin=subprocess.PIPE, pass_fds=[flock.call_args.args[0]]
        )
    try:
        assert server.store(label(1), 1, DATA)
    finally:
        child.communicate(b"\n")


def test_forgetting_fails_only_if_pages_remain(tmp_path):
    (tmp_path / "file").touch()
    tier(tmp_path / "file").forget(space := space_of(label(1).key))
    server = tier(tmp_path)
    assert server.store(label(1), 1, DATA)
    (place := tmp_path / "pages" / space.hex()).rename(tmp_path / "moved")
    place.symlink_to(tmp_path / "moved")
    with pytest.raises(CacheError, match="link"):
        server.forget(space)
