"""Packed weights on disk: a second start maps them, and no state of the folder changes an answer."""

import errno
import fcntl
import gc
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from kvell import LLM, SamplingParams
from kvell.backends import weight_cache
from kvell.backends.cpu import CpuBackend
from kvell.backends.weight_cache import WeightCache
from kvell.cli import app
from kvell.models import load_model
from kvell.models.tensors import Tensor
from tests.backends.test_cpu import score
from tests.backends.test_levels import quantised
from tests.models.folders import edit_json, edit_weights
from tests.models.test_families import write
from tests.support.models import write_tiny_model

AMPLE = 1 << 30
KEYS = [digit * 48 for digit in "0123"]


def start(program, cache_dir, quant="int8", capacity=AMPLE, progress=lambda done, total: None):
    """What it computes, its fingerprint, and whether it had to pack."""
    calls = []
    cache = WeightCache(cache_dir, capacity) if cache_dir else None
    backend = CpuBackend(program, quant, 2, progress=lambda *both: calls.append(progress(*both)), cache=cache)
    return score(backend, [40]), backend.fingerprint, bool(calls)


def files(cache_dir):
    return [file.path for file in WeightCache(cache_dir).files()]


def overwrite(path, data):
    path.unlink()
    path.write_bytes(data)


@pytest.fixture
def program(tiny_model):
    return load_model(tiny_model).program


@pytest.mark.parametrize("quant", ["int8", "int4", "none", "file"])
@pytest.mark.parametrize("name", ["llama", "gemma4, shared KV", "gpt_oss", "deepseek_v3", "qwen3_next", "nemotron_h"])
def test_a_second_start_reads_no_matrix_and_gives_the_same_bits(
    name, quant, tmp_path, tiny_model, cache_dir, monkeypatch
):
    program = load_model(write(name, tmp_path, tiny_model)).program
    *wanted, _ = start(program, None, quant)
    assert start(program, cache_dir, quant) == (*wanted, True)
    program = load_model(tmp_path).program
    monkeypatch.delattr(Tensor, "read")
    assert start(program, cache_dir, quant) == (*wanted, False)


def test_levels_are_mapped_too(program, tmp_path, cache_dir):
    program = quantised(program, ["Q4_0", "Q8_0", "Q5_1"], tmp_path)
    *wanted, _ = start(program, None, "file")
    assert [start(program, cache_dir, "file") for _ in range(2)] == [(*wanted, True), (*wanted, False)]


def test_mapped_weights_do_not_count_as_free_memory(program, cache_dir, monkeypatch):
    monkeypatch.setattr("kvell.backends.cpu.available_memory", lambda: AMPLE)
    gc.collect()
    before = (plain := CpuBackend(program, "int8", 1)).free_memory(1)
    mapping = [CpuBackend(program, "int8", 1, cache=WeightCache(cache_dir, AMPLE)) for _ in range(2)]
    assert before - mapping[1].free_memory(1) == sum(map(len, plain._decoder.packed()))


def negate(name):
    return lambda folder: edit_weights(folder, lambda weights: weights.update({name: -weights[name]}))


def change_in_place_and_keep_the_time(folder):
    before = (path := folder / "model.safetensors").stat()
    with path.open("r+b") as file:
        file.seek(-3000, os.SEEK_END)
        file.write(bytes(2000))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        negate("lm_head.weight"),
        negate("model.norm.weight"),
        change_in_place_and_keep_the_time,
        lambda folder: edit_json(folder / "config.json", rope_theta=500),  # the rehearsal's attention changes
    ],
)
def test_a_changed_model_is_packed_again(change, tmp_path, cache_dir):
    before = start(load_model(write_tiny_model(tmp_path, dtype="float32")).program, cache_dir)
    change(tmp_path)
    program = load_model(tmp_path).program
    assert start(program, cache_dir) == start(program, None) != before


def test_a_new_version_of_the_files_takes_the_place_of_the_old(tmp_path, program, cache_dir):
    start(program, cache_dir)
    other = load_model(write_tiny_model(tmp_path)).program
    for quant in ("int8", "int4"):
        start(other, cache_dir, quant)
    (tmp_path / "model.safetensors").chmod(0o600)
    assert start(other, cache_dir)[2] and len(files(cache_dir)) == 2 and not start(program, cache_dir)[2]


def test_a_start_that_maps_applies_a_lower_cap_and_tidies_up(program, cache_dir):
    start(program, cache_dir)
    (own,) = files(cache_dir)
    start(program, cache_dir, "int4")
    own.with_suffix(".dead.partial").touch()
    assert not start(program, cache_dir, capacity=own.stat().st_size)[2]
    assert files(cache_dir) == [own]


def test_a_writer_that_finds_no_room_evicts_nothing(cache_dir, caplog):
    cache, piece = WeightCache(cache_dir, 10_000), np.zeros(3000, np.uint8)
    assert cache.save(KEYS[0], [piece], "print")
    with (cache.root / f"{KEYS[1]}.busy.partial").open("wb") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        other.truncate(8000)
        assert not cache.save(KEYS[2], [piece], "print")
    assert "other servers are filling" in caplog.text and cache.load(KEYS[0], 1)


def test_each_quant_and_each_choice_of_rows_has_its_own_file(program, cache_dir):
    reversed_head = replace(program.head, weight=program.head.weight.pick(np.arange(320)[::-1]))
    same_head = replace(program.head, weight=program.head.weight.pick(np.arange(320)))
    starts = [
        (program, "int8"),
        (program, "int4"),
        *((replace(program, head=h), "int8") for h in (reversed_head, same_head)),
    ]
    assert all(start(each, cache_dir, quant)[2] for each, quant in starts)
    assert len(files(cache_dir)) == 4


def test_a_model_that_changes_while_it_is_packed_is_not_kept(tmp_path, cache_dir):
    program = load_model(write_tiny_model(tmp_path)).program
    start(program, cache_dir, progress=lambda done, total: done == 2 and change_in_place_and_keep_the_time(tmp_path))
    assert not files(cache_dir)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_any_damage_means_packing_again(program, cache_dir, caplog, data):
    *wanted, _ = start(program, cache_dir)
    (path,) = files(cache_dir)
    sound = path.read_bytes()
    at = data.draw(st.integers(0, len(sound) - 1) | st.integers(len(sound) - 250, len(sound) - 1))
    flipped = sound[:at] + bytes([sound[at] ^ 1 << data.draw(st.integers(0, 7))]) + sound[at + 1 :]
    overwrite(path, data.draw(st.sampled_from([flipped, sound[:at], sound[at + 1 :], sound + b"\0"])))
    caplog.clear()
    assert start(program, cache_dir) == (*wanted, True)
    assert "packed again" in caplog.text
    assert path.read_bytes() == sound


def test_a_file_under_another_name_or_a_pipe_is_not_used(program, cache_dir):
    wanted = start(program, cache_dir)
    start(program, cache_dir, "int4")
    own, other = files(cache_dir)
    other.replace(own)
    assert start(program, cache_dir) == wanted
    own.unlink()
    os.mkfifo(own)
    assert start(program, cache_dir) == wanted


def test_checksums_cover_every_piece(cache_dir, monkeypatch):
    monkeypatch.setattr(weight_cache, "_PIECE", 1 << 16)
    cache, whole = WeightCache(cache_dir, AMPLE), np.random.default_rng(0).integers(0, 256, 300_000, np.uint8)
    assert cache.save(KEYS[0], np.split(whole, [10, 1 << 16, 200_000]), "print")
    assert cache.load(KEYS[0], 2).data.tobytes() == whole.tobytes()
    (path,) = files(cache_dir)
    sound = path.read_bytes()
    for at in (0, 1 << 16, 299_999):
        overwrite(path, sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        assert cache.load(KEYS[0], 2) is None
        path.touch()


@pytest.mark.parametrize("fault", ["cap", "full", "filling", "read-only", "a file"])
def test_a_store_that_cannot_be_written_costs_only_a_warning(fault, program, cache_dir, caplog, monkeypatch):
    def fail(number):
        def call(*arguments, **options):
            raise OSError(number, os.strerror(number))

        return call

    if fault == "full":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(1 << 40, 0, 1 << 30))
    elif fault == "filling":
        monkeypatch.setattr(weight_cache, "_checksum", fail(errno.ENOSPC))
    elif fault == "read-only":  # permissions do not bind root
        monkeypatch.setattr(Path, "mkdir", fail(errno.EROFS))
    elif fault == "a file":
        cache_dir.write_text("mine")
    assert start(program, cache_dir, capacity=1000 if fault == "cap" else AMPLE) == start(program, None)
    assert caplog.text.count("\n") == caplog.text.count("not kept") == 1
    assert not files(cache_dir)


def test_the_least_recently_used_go_first_and_other_files_stay(cache_dir):
    cache, piece = WeightCache(cache_dir, 35_000), [np.ones(10_000, np.uint8)]
    for age, key in enumerate(KEYS[:3]):
        assert cache.save(key, piece, "print")
        os.utime(cache.root / f"{key}.packed", (age, age))
    (cache.root / "notes.txt").write_bytes(bytes(50_000))
    (cache.root / f"{KEYS[1]}.dead.partial").write_bytes(bytes(50_000))
    in_use = cache.load(KEYS[1], 1)
    assert cache.load(KEYS[0], 1) and cache.save(KEYS[3], piece, "print")
    assert {path.stem for path in cache.root.iterdir()} == {KEYS[0], KEYS[1], KEYS[3], "notes"}

    with (cache.root / f"{KEYS[1]}.alive.partial").open("wb") as other:
        other.truncate(24_000)
        fcntl.flock(other, fcntl.LOCK_EX)
        assert cache.save(KEYS[2], piece, "print")
        assert len(files(cache_dir)) == 2
        assert not cache.save(KEYS[0], [*piece, *piece], "print")
    assert in_use.data.all()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_two_first_starts_end_up_sharing_one_file(tiny_model, cache_dir):
    script = "import sys, kvell; llm = kvell.LLM(sys.argv[1]); print(flush=True); sys.stdin.read()"
    command, mapped = [sys.executable, "-c", script, tiny_model], []
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as one,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other,
    ):
        for process in (one, other):
            process.stdout.readline()
            lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
            mapped += [(line.split()[1], int(line.split()[4])) for line in lines if ".packed" in line]
    (path,) = files(cache_dir)
    assert mapped == [("r--s", path.stat().st_ino)] * 2


def test_the_cache_command_lists_verifies_and_clears_them(tiny_model, cache_dir):
    def kvell(*arguments):
        result = CliRunner().invoke(app, ["cache", *arguments])
        return result.exit_code, result.output

    prompt, params = list(range(3, 73)), SamplingParams(temperature=0, max_tokens=4, logprobs=1)
    LLM(tiny_model, weight_cache=0).close()
    assert not files(cache_dir)
    LLM(tiny_model, quant="int4").close()
    with LLM(tiny_model) as llm:
        wanted = llm.generate(prompt, params)[0].logprobs
        rows = kvell("ls")[1].partition("PACKED WEIGHTS")[2].splitlines()[1:]
        assert [row.split()[-2:] for row in rows] == [["int8", str(tiny_model)], ["int4", str(tiny_model)]]
        assert kvell("verify")[0] == 0
        overwrite(damaged := files(cache_dir)[0], b"x" + damaged.read_bytes())
        status, output = kvell("verify")
        assert status == 1 and str(damaged) in output and "1 files of packed weights sound, 1 damaged" in output
        assert kvell("verify", "--repair")[0] == 0 and not damaged.exists()
        assert "Removed 1 files" in kvell("clear", "--weights")[1] and not files(cache_dir)
        assert llm.generate(prompt, params)[0].logprobs == wanted
    with LLM(tiny_model) as llm:
        assert llm.generate(prompt, params)[0].usage.cached_tokens == 64
    assert kvell("clear")[0] == 0 and not files(cache_dir)
