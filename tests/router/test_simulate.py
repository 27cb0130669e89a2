"""The simulator and its command."""

import json
import random
from collections import OrderedDict
from dataclasses import astuple, replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import typer
from typer.testing import CliRunner

from kvell.cli.simulate import simulate
from kvell.errors import OptionError
from kvell.router.hashing import Prompt
from kvell.router.simulation.cache import TraceRequest
from kvell.router.simulation.fleet import Fleet, hit_rate_bound, round_robin_rate
from kvell.router.simulation.one_cache import block_hit_rate
from kvell.router.simulation.policies import POLICIES
from kvell.router.simulation.setup import Setup
from kvell.router.simulation.trace import Arrival, Trace, read_trace
from kvell.scheduler.request import Terms

TRACES = Path(__file__).parents[2] / "../shared/data/traces"
LINES = [
    {"timestamp": 1000, "input_length": 1100, "output_length": 5, "hash_ids": [7, 8, 9]},
    {"timestamp": 3500, "input_length": 1600, "output_length": 9, "hash_ids": [7, 8, 10, 11]},
]
TEXT = "".join(json.dumps(line) + "\n" for line in LINES)
SMALL = Setup(replicas=3, token_bytes=1, kv_cache=640, prefill_speed=1000, memory_speed=1e6, host_speed=1e4)
TIERED = replace(SMALL, host_cache=1280, disk_cache=6400, disk_speed=3000)


def conversations(seed, requests=120):
    rng, chats, arrivals, seconds = random.Random(seed), [[0] for _ in range(12)], [], 0.0
    for number in range(requests):
        chat = rng.choice(chats)
        if len(chat) > 20:
            del chat[1:]
        chat += [10 * (number + 1) + place for place in range(rng.randint(1, 5))]
        seconds += rng.expovariate(15)
        arrivals.append(Arrival(seconds, 16 * len(chat) + rng.randrange(16), rng.randint(1, 60), chat.copy()))
    return Trace(arrivals, 16)


def run(trace, setup, policy, speed=1.0, **options):
    fleet = Fleet(trace, setup, **options)
    return fleet, fleet.run(POLICIES[policy](fleet), speed)


def command(*arguments):
    app = typer.Typer()
    app.command()(simulate)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


@pytest.fixture
def path(tmp_path):
    (tmp_path / "trace.jsonl").write_text(TEXT)
    return tmp_path / "trace.jsonl"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n \r\n").encode(),
        TEXT.replace("{", '{"user": "J\xfcrgen", ').strip().encode("latin-1"),
        TEXT.replace("1100", "1100.0").replace("3500", '"3500"').encode(),
        "\n".join(TEXT.split("\n")[::-1]).encode(),
    ],
)
def test_a_trace_is_read_however_it_was_saved(path, data):
    path.write_bytes(data)
    assert read_trace(path).arrivals == [(0, 1100, 5, [0, 1, 2]), (2.5, 1600, 9, [0, 1, 3, 4])]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "JSON object"),
        ('{"timestamp": 0}', "input_length"),
        (json.dumps(LINES[0] | {"output_length": -1}), "output_length"),
        (json.dumps(LINES[0] | {"timestamp": "nan"}), "timestamp"),
        (json.dumps(LINES[0] | {"input_length": 48}), "--block-tokens"),
    ],
)
def test_a_bad_line_is_named_by_number(path, line, cause):
    path.write_text(f"{TEXT}\n{line}\n")
    with pytest.raises(OptionError, match=f"line 4: .*{cause}"):
        read_trace(path)


@pytest.mark.parametrize(("name", "blocks", "rate"), [("conversation", 10_000, 0.2116), ("synthetic", 1000, 0.0841)])
@pytest.mark.skipif(not TRACES.exists(), reason="needs the Mooncake traces")
def test_the_published_traces_have_their_known_hit_rates(name, blocks, rate):
    trace = read_trace(TRACES / f"{name}_trace.jsonl")
    assert block_hit_rate(trace, blocks, one_off_seconds=0) == pytest.approx(rate, abs=0.0001)


@pytest.mark.parametrize("capacity", [5, 40, 100, 10_000])
def test_one_cache_agrees_with_a_plain_lru(capacity):
    trace, cache, found = conversations(0), OrderedDict(), 0
    for arrival in trace.arrivals:
        found += [*(block in cache for block in arrival.blocks), False].index(False)
        for block in reversed(arrival.blocks):
            cache[block] = cache.pop(block, None)
        while len(cache) > capacity:
            cache.popitem(last=False)
    assert block_hit_rate(trace, capacity, 0) == found / sum(len(arrival.blocks) for arrival in trace.arrivals)


@pytest.mark.parametrize("setup", [SMALL, TIERED], ids=["pool", "tiers"])
def test_with_a_state_hits_end_at_snapshots_and_the_index_knows_it(setup):
    setup, trace = replace(setup, kv_cache=1280), conversations(0)
    plain, hybrid = (run(trace, replace(setup, state_bytes=size), "kvell", 0.2) for size in (0, 100))
    assert 0.3 < hybrid[1].hit_rate < plain[1].hit_rate
    fleet = hybrid[0]
    for arrival in trace.arrivals:
        hits = fleet.index.match(Prompt(fleet.prompt_ids(arrival)), range(3))
        for number, replica in enumerate(fleet.replicas):
            request, limit = TraceRequest(arrival, 0, 16, Terms()), (arrival.prompt_tokens - 1) // 16
            in_pool, told = 16 * len(replica.cache.match(request, limit)), sum(hits.get(number, ()))
            assert told >= in_pool if setup.host_cache else told == in_pool


def test_a_pool_must_hold_the_state_too(path):
    with pytest.raises(OptionError, match="does not fit a replica"):
        command(path, "--kv-cache", "1GiB", "--state-size", "450MiB")
    assert "kvell" in command(path, "--kv-cache", "1GiB", "--state-size", "150MiB")


def test_a_lone_request_takes_what_the_costs_say():
    setup = replace(SMALL, step_seconds=1e-9, attention_depth=320, memory_speed=3360)
    _, result = run(Trace([Arrival(0, 320, 11, list(range(20)))], 16), setup, "kvell")
    assert result.mean_ttft == pytest.approx(0.32 * 1.5)
    assert result.token_gap == pytest.approx(0.001 + 21 * 16 / 3360)


def test_a_prefix_that_left_the_pool_is_loaded_at_its_tiers_speed():
    arrivals = [Arrival(9 * n, 513, 1, list(range(first, first + 32))) for n, first in enumerate([0, 100, 200, 0])]
    fleet, _ = run(Trace(arrivals, 16), replace(SMALL, replicas=1, kv_cache=528, host_cache=9999), "kvell")
    job = fleet.jobs[-1]
    assert job.cached_tokens == 512 and job.first_token - job.arrived == pytest.approx(512 / 1e4 + 0.006, abs=0.001)


@pytest.mark.parametrize("setup", [SMALL, TIERED])
@pytest.mark.parametrize("seed", range(3))
def test_skipping_decode_steps_changes_nothing(setup, seed):
    skipping, stepping = (run(conversations(seed), setup, "round-robin", skip=skip)[1] for skip in (True, False))
    assert astuple(skipping) == pytest.approx(astuple(stepping))


@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_serves_every_request_and_the_index_stays_true(policy):
    trace = conversations(1)
    fleet, result = run(trace, TIERED, policy)
    assert all(job.arrived < job.first_token <= job.finished < 1000 for job in fleet.jobs)
    assert 0 < result.hit_rate <= hit_rate_bound(trace) and not fleet.index.skipped
    for number, replica in enumerate(fleet.replicas):
        replica.scheduler.audit()
        for arrival in trace.arrivals:
            pages = replica.cache.pool.match(block.to_bytes(4, "little") for block in arrival.blocks)
            assert fleet.index.layer_rates(number, Prompt(fleet.prompt_ids(arrival)))[0] == len(pages) / len(
                arrival.blocks
            )


def test_our_policy_beats_round_robin_and_a_seed_repeats():
    trace, setup = conversations(2, 300), replace(SMALL, kv_cache=2560)
    ours, again, plain = (run(trace, setup, policy)[1] for policy in ("kvell", "kvell", "round-robin"))
    assert ours == again and ours.hit_rate > plain.hit_rate and ours.mean_ttft < 0.8 * plain.mean_ttft


def test_round_robin_sustains_what_its_replicas_can_read():
    trace = Trace([Arrival(n, 160, 1, list(range(10 * n, 10 * n + 10))) for n in range(90)], 16)
    assert round_robin_rate(trace, SMALL) == pytest.approx(3 * 1000 / 160, rel=0.02)


def test_the_command_prints_a_row_for_each_combination_and_draws_them(path):
    plot = path.with_name("plot.svg")
    output = command(path, "--replicas", "1,2", "--kv-cache", "1G", "--kv-cache", "2G", "--plot", plot)
    rows = output.splitlines()[3:]
    assert output.startswith("Simulated") and len(rows) == 8
    assert [f"{1024 / 2700:.4f}" in row for row in rows[-2:]] == [True, False]
    assert len(ElementTree.parse(plot).findall("{*}rect")) == 3 * 8
    assert command(path, "--blocks", "1,unlimited").split()[-4:] == ["unlimited", "-", "0.2857", "0.2857"]
    assert len(command(path, "--replicas", 2, "--policy", "all", "--load", 0.9).splitlines()) == 3 + len(POLICIES)


@pytest.mark.parametrize(
    "arguments",
    [
        "--replicas 0",
        "--blocks 10,000",
        "--blocks 5 --replicas 2",
        "--kv-cache 1M",
        "--policy best",
        "--load 0",
        "--speed 2 --load 1",
        "--step-ms nan",
        "--plot plot.png",
    ],
)
def test_a_bad_flag_is_named(path, arguments):
    with pytest.raises(OptionError, match=arguments.split()[0]):
        command(path, *arguments.split())
