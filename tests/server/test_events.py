"""A server's KV events, read by the router's index."""

import random
import time

import msgspec
import pytest
import zmq

from kvell.cache.peer.messages import SIGNATURE_HEADER, sign
from kvell.router import Layer, PrefixIndex
from tests.server.test_persistence import ask, prompt
from tests.support.server import Server

TIERS = ("--kv-events", "on", "--kv-cache", "96KiB", "--host-cache", "160KiB", "--disk-cache", "300KiB")


@pytest.fixture
def context():
    context = zmq.Context()
    context.setsockopt(zmq.RCVTIMEO, 30_000)
    yield context
    context.destroy(linger=0)


def replay(context, server, first=0):
    with context.socket(zmq.DEALER) as dealer:
        dealer.connect(server.http.get("/server_info").json()["kv_events"]["replay_endpoint"])
        dealer.send_multipart([b"nonsense"])
        dealer.send_multipart([b"", first.to_bytes(8)])
        return [frames[1:] for frames in iter(dealer.recv_multipart, [b"", b"", b"\xff" * 8, b""])]


def snapshot(server):
    data = server.http.get("/kv/snapshot").raise_for_status().content
    # The values follow one another, so an array's header makes them one value.
    for count in range(1, 15):
        try:
            return msgspec.msgpack.decode(bytes([0x90 + count]) + data)
        except msgspec.DecodeError:
            continue
    raise AssertionError("not a run of msgpack values")


def rates(payloads, prompts):
    index = PrefixIndex()
    for payload in payloads:
        index.apply("node", payload)
    return [[index.get_layer_prefix_hit_rate("node", tokens, layer) for layer in Layer] for tokens in prompts]


def settled(server):
    """A snapshot, once the writers have caught up."""
    last = None
    while last != (header := (taken := snapshot(server))[0]):
        last = header
        time.sleep(0.2)
    return taken


def test_events_and_snapshots_predict_every_hit_also_after_a_restart(tiny_model, context):
    rng = random.Random(0)
    prompts = [prompt(i % 3, 64) + prompt(10 + i, 32 * rng.randint(1, 5) + 5) for i in range(14)]
    with Server(*TIERS, model=tiny_model) as server:
        for tokens in rng.choices(prompts, k=30):
            ask(server, tokens, max_tokens=1)
        header, *batches = settled(server)
        frames = replay(context, server)
        assert [int.from_bytes(number) for _, number, _ in frames] == list(range(header["seq"]))
        before = rates(batches, prompts)
        assert before == rates([payload for _, _, payload in frames], prompts)
        assert all(any(column) and not all(rate == 1 for rate in column) for column in zip(*before, strict=True))

        server.stop()
        server.start()
        restarted, *batches = settled(server)
        assert restarted["epoch"] == server.http.get("/health").json()["epoch"] != header["epoch"]
        assert rates(batches, prompts) == [[0, 0, disk] for _, _, disk in before]
        for tokens in prompts[:6]:
            predicted = max(rates(settled(server)[1:], [tokens])[0]) * (len(tokens) // 32) * 32
            assert ask(server, tokens, max_tokens=1)[1]["cached_tokens"] == round(predicted)

        server.http.post("/reset_prefix_cache")
        assert len(settled(server)) == 1


def test_a_subscriber_sees_a_namespace_and_never_the_salt(tiny_model, context):
    with Server("--kv-events", "on", "--disk-cache", "0", model=tiny_model) as server:
        events = server.http.get("/server_info").json()["kv_events"]
        assert events["endpoint"].startswith("tcp://127.0.0.1:") and events["replay_endpoint"].startswith(
            "tcp://127.0.0.1:"
        )
        subscriber = context.socket(zmq.SUB)
        subscriber.subscribe("kv@")
        subscriber.connect(events["endpoint"])
        for seed in range(1000):
            ask(server, prompt(seed, 70), cache_salt="pepper")
            if subscriber.poll(50):
                break
        topic, _, payload = subscriber.recv_multipart()
        (event,) = msgspec.msgpack.decode(payload)[1]
        rendered = server.http.post("/v1/completions/render", json={"prompt": "a", "cache_salt": "pepper"}).json()
        assert event["extra_keys"] == [[rendered[0]["cache_namespace"]], None]
        assert (len(event["token_ids"]), event["parent_block_hash"], event["medium"]) == (64, None, "GPU")
        assert b"pepper" not in payload and topic.decode() == events["topic"]


def test_snapshots_are_guarded(tiny_model):
    signed = {SIGNATURE_HEADER: sign("secret", b"")}
    for flags, statuses in [
        ((), (403, 403)),
        (("--kv-events", "on", "--api-key", "k"), (403, 403)),
        (("--kv-events", "on", "--api-key", "k", "--cluster-key", "secret"), (403, 200)),
    ]:
        with Server(*flags, model=tiny_model) as server:
            headers = ({"x-api-key": "k"}, signed)
            assert tuple(server.http.get("/kv/snapshot", headers=each).status_code for each in headers) == statuses
