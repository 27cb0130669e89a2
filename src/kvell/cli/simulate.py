"""`kvell simulate`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvell.engine.options import format_size, parse_size
from kvell.errors import OptionError

if TYPE_CHECKING:
    from kvell.router.simulation.plot import Bars
    from kvell.router.simulation.setup import Setup
    from kvell.router.simulation.trace import Trace


def _swept(kind: str, help: str) -> Any:
    return typer.Option(metavar=kind, help=help, rich_help_panel="A row for each combination; repeat or use commas")


def _model(kind: str, help: str, **limits: Any) -> Any:
    return typer.Option(
        metavar=kind, help=help, rich_help_panel="Each replica (default: an 8B model on a GPU)", **limits
    )


def simulate(
    trace: Annotated[Path, typer.Argument(help="Requests in Mooncake's format, one JSON object a line.")],
    replicas: Annotated[list[str] | None, _swept("N", "Default: 4,8.")] = None,
    kv_cache: Annotated[list[str] | None, _swept("SIZE", "Each replica's pool. Default: 56GiB.")] = None,
    host_cache: Annotated[list[str] | None, _swept("SIZE", "Each replica's host tier. Default: 0.")] = None,
    disk_cache: Annotated[list[str] | None, _swept("SIZE", "Each replica's disk tier. Default: 0.")] = None,
    policy: Annotated[list[str] | None, _swept("NAME", "A routing policy, or all. Default: kvell,round-robin.")] = None,
    blocks: Annotated[
        list[str] | None,
        typer.Option(metavar="N", help="Instead, show the hit rate of one cache of N blocks, or of 'unlimited'."),
    ] = None,
    speed: Annotated[float | None, typer.Option(metavar="X", help="Replay X times as fast as recorded.")] = None,
    load: Annotated[float | None, typer.Option(metavar="X", help="Replay at X of what round robin sustains.")] = None,
    block_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="Tokens for each of the hash_ids.")] = 512,
    plot: Annotated[Path | None, typer.Option(metavar="FILE.svg", help="Also draw the table.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Of the random choices between equal replicas.")] = 0,
    kv_bytes_per_token: Annotated[str, _model("SIZE", "The size of one token's KV.")] = "128KiB",
    state_size: Annotated[str, _model("SIZE", "The size of one sequence's recurrent state, in a hybrid model.")] = "0",
    prefill_speed: Annotated[float, _model("N", "Tokens per second at the start of a prompt.")] = 30_000,
    attention_depth: Annotated[float, _model("N", "The depth at which a prompt token takes twice as long.")] = 30_000,
    step_ms: Annotated[float, _model("MS", "One decode step of one short request.")] = 6,
    memory_speed: Annotated[str, _model("SIZE", "Bytes per second at which streams read their KV.")] = "2.5TB",
    host_speed: Annotated[str, _model("SIZE", "Bytes per second loaded from the host tier.")] = "20GB",
    disk_speed: Annotated[str, _model("SIZE", "Bytes per second loaded from the disk tier.")] = "3GB",
    max_num_seqs: Annotated[int, _model("N", "Most requests that run at once.", min=1)] = 64,
    max_num_batched_tokens: Annotated[int, _model("N", "Most tokens in one step.", min=1)] = 8192,
    slo_tbt_ms: Annotated[float, _model("MS", "Target for the longest pause in a stream.")] = 250,
    lru: Annotated[bool, typer.Option("--lru", help="Evict by plain LRU, as other servers do.")] = False,
) -> None:
    """Replay a trace through the real cache, scheduler and router: how much cache and how many replicas?"""
    from kvell.router.simulation.plot import draw
    from kvell.router.simulation.setup import Setup
    from kvell.router.simulation.trace import read_trace

    if speed is not None and load is not None:
        raise OptionError("--speed and --load both set the rate of requests. Give one.")
    if blocks and any((replicas, kv_cache, host_cache, disk_cache, policy, speed, load)):
        raise OptionError("--blocks measures one cache by itself. Leave out the replicas' sizes, policies and rates.")
    if blocks and parse_size(state_size, "--state-size"):
        raise OptionError("--blocks counts blocks of KV alone. Leave out --state-size, or simulate --replicas 1.")
    if plot and (plot.suffix.lower() != ".svg" or not plot.parent.is_dir()):
        raise OptionError(f"--plot must name an .svg file in a folder that exists, not {plot}.")
    model = Setup(
        token_bytes=int(_positive(parse_size(kv_bytes_per_token, "--kv-bytes-per-token"), "--kv-bytes-per-token")),
        state_bytes=parse_size(state_size, "--state-size"),
        max_num_seqs=max_num_seqs,
        step_tokens=max_num_batched_tokens,
        pause_seconds=_positive(slo_tbt_ms, "--slo-tbt-ms") / 1000,
        step_seconds=_positive(step_ms, "--step-ms") / 1000,
        prefill_speed=_positive(prefill_speed, "--prefill-speed"),
        attention_depth=_positive(attention_depth, "--attention-depth"),
        memory_speed=_positive(parse_size(memory_speed, "--memory-speed"), "--memory-speed"),
        host_speed=_positive(parse_size(host_speed, "--host-speed"), "--host-speed"),
        disk_speed=_positive(parse_size(disk_speed, "--disk-speed"), "--disk-speed"),
        one_off_seconds=0 if lru else Setup.one_off_seconds,
    )
    sizes = itertools.product(
        [_count(text, "--replicas") for text in _values(replicas, "4,8")],
        [parse_size(text, "--kv-cache") for text in _values(kv_cache, "56GiB")],
        [parse_size(text, "--host-cache") for text in _values(host_cache, "0")],
        [parse_size(text, "--disk-cache") for text in _values(disk_cache, "0")],
    )
    setups = [replace(model, replicas=n, kv_cache=kv, host_cache=host, disk_cache=disk) for n, kv, host, disk in sizes]
    speed = 1 if speed is None else _positive(speed, "--speed")
    load = None if load is None else _positive(load, "--load")
    requests = read_trace(trace, block_tokens)

    if blocks:
        capacities = [None if text == "unlimited" else _count(text, "--blocks") for text in _values(blocks, "")]
        panels, rows = ["Share of blocks found"], list(_one_cache(requests, capacities, model))
    else:
        panels = ["Share of prompt tokens cached", "Mean seconds to first token", "99th percentile"]
        rows = list(_fleets(requests, setups, _policies(policy), speed, load, seed))
    if plot:
        try:
            plot.write_text(draw(f"Simulated: {trace.name}", panels, rows), encoding="utf-8", errors="replace")
        except OSError as error:
            raise OptionError(f"Cannot write {plot}: {error.strerror}. Check --plot.") from None


def _one_cache(trace: Trace, capacities: list[int | None], model: Setup) -> Iterator[Bars]:
    from kvell.router.simulation.one_cache import block_hit_rate
    from kvell.router.simulation.plot import Bars

    print(f"Simulated: {len(trace.arrivals)} requests, one at a time. The share of their blocks that one cache has:\n")
    print(f"{'BLOCKS':>10}{'SIZE':>12}{'LRU':>9}{'KVELL':>9}", flush=True)
    for capacity in capacities:
        lru, ours = block_hit_rate(trace, capacity, one_off_seconds=0), block_hit_rate(trace, capacity)
        size = format_size(capacity * trace.block_tokens * model.token_bytes) if capacity else "-"
        print(f"{capacity or 'unlimited':>10}{size:>12}{lru:>9.4f}{ours:>9.4f}", flush=True)
        yield from (Bars(f"{capacity or 'unlimited'} blocks", *bar) for bar in (("kvell", [ours]), ("LRU", [lru])))


def _fleets(
    trace: Trace, setups: list[Setup], policies: list[str], speed: float, load: float | None, seed: int
) -> Iterator[Bars]:
    from kvell.router.simulation.fleet import Fleet, check_fit, hit_rate_bound, speed_for
    from kvell.router.simulation.plot import Bars
    from kvell.router.simulation.policies import POLICIES

    for setup in setups:
        check_fit(trace, setup)
    print(f"Simulated: {len(trace.arrivals)} requests, recorded over {trace.seconds:.0f} s.", end=" ")
    print(f"One endless cache would have {hit_rate_bound(trace):.4f} of their prompt tokens.\n")
    print(f"{'REPLICAS':>8}{'POOL':>11}{'HOST':>11}{'DISK':>11}{'SPEED':>8}  {'POLICY':<14}{'HITS':>7}", end="")
    print(f"{'TTFT MEAN':>11}{'MEDIAN':>9}{'P99':>9}{'TOKEN GAP':>11}", flush=True)
    for setup in setups:
        speed = speed_for(load, trace, setup) if load else speed
        pool, host, disk = map(format_size, (setup.kv_cache, setup.host_cache, setup.disk_cache))
        for name in policies:
            fleet = Fleet(trace, setup, seed)
            row = fleet.run(POLICIES[name](fleet), speed)
            print(
                f"{setup.replicas:>8}{pool:>11}{host:>11}{disk:>11}{speed:>7.2f}x  {name:<14}{row.hit_rate:>7.4f}"
                f" {row.mean_ttft:>8.3f} s {row.median_ttft:>6.2f} s {row.p99_ttft:>6.2f} s"
                f" {row.token_gap * 1000:>7.1f} ms",
                flush=True,
            )
            group = f"Replicas {setup.replicas}, pool {pool}, host {host}, disk {disk}"
            yield Bars(group, name, [row.hit_rate, row.mean_ttft, row.p99_ttft])


def _policies(given: list[str] | None) -> list[str]:
    from kvell.router.simulation.policies import POLICIES

    names = _values(given, "kvell,round-robin")
    for name in names:
        if name not in (*POLICIES, "all"):
            raise OptionError(f"--policy must be all, or among {', '.join(POLICIES)}; not {name!r}.")
    return list(POLICIES) if "all" in names else names


def _values(given: list[str] | None, default: str) -> list[str]:
    return [text.strip() for text in ",".join(given or [default]).split(",")]


def _count(text: str, flag: str) -> int:
    if not (text.isdecimal() and len(text) < 10 and text[0] != "0"):
        raise OptionError(f"{flag} takes whole numbers above 0, without thousands separators; not {text!r}.")
    return int(text)


def _positive(value: float, flag: str) -> float:
    if not 1e-9 < value < 1e18:
        raise OptionError(f"{flag} must be a number above 0, not {value:g}.")
    return value
