"""Following events that are late, lost or restarted, from stand-ins for vLLM and Kvell."""

import json
import threading
from contextlib import contextmanager

import msgspec
import pytest
import zmq

from kvell.router.proxy.sources import Source
from tests.router.proxy.support import Router, Stub, blocks, over, prompt, until


def stored(seed, **fields):
    """Four blocks of 16."""
    hashes = [4 * seed + place + 1 for place in range(4)]
    event = {"type": "BlockStored", "block_hashes": hashes, "token_ids": prompt(seed, 64), "block_size": 16}
    return msgspec.msgpack.encode([0.0, [event | fields], 0])


class Publisher:
    def __init__(self, context, with_topic):
        self.log, self.next, self.stopped = {}, 0, False
        self._live, self._replay, self._topic = context.socket(zmq.XPUB), context.socket(zmq.ROUTER), [b""] * with_topic
        self.ports = [socket.bind_to_random_port("tcp://127.0.0.1") for socket in (self._live, self._replay)]

    def add(self, payload, live=True, kept=True):
        seq, self.next = self.next, self.next + 1
        if kept:
            self.log[seq] = payload
        if live:
            self.send(b"", seq.to_bytes(8, "big"), payload)

    def send(self, *frames):
        self._live.send_multipart(frames)

    def wait_for_subscriber(self):
        assert self._live.poll(60_000)

    def answer_replays(self):
        while not self.stopped:
            if self._replay.poll(20):
                client, _, start = self._replay.recv_multipart()
                kept = [item for item in self.log.copy().items() if item[0] >= int.from_bytes(start, "big")]
                for seq, payload in [*kept, (2**64 - 1, b"")]:
                    self._replay.send_multipart([client, b"", *self._topic, seq.to_bytes(8, "big"), payload])


@contextmanager
def publishing(with_topic=True):
    context = zmq.Context()
    publisher = Publisher(context, with_topic)
    thread = threading.Thread(target=publisher.answer_replays)
    thread.start()
    try:
        yield publisher
    finally:
        publisher.stopped = True
        thread.join()
        context.destroy(linger=0)


@pytest.mark.parametrize("with_topic", [True, False])
def test_a_vllm_replica_is_followed_through_gaps_and_restarts(with_topic):
    def answer(request):
        if request.path == "/v1/chat/completions/render":
            return request.reply({"token_ids": prompt(1, 65)})
        return request.reply({"usage": {"prompt_tokens_details": {"cached_tokens": 48}}})

    def predicted(path, **body):
        before = router.count("predicted_hit_tokens_total", vllm.url)
        router.http.post(path, json=body)
        return router.count("predicted_hit_tokens_total", vllm.url) - before

    with publishing(with_topic) as events, Stub(answer) as vllm, Stub() as other:
        events.add(stored(0), live=False)
        events.add(stored(1, extra_keys=[["salt"], None, None, None]), live=False)
        address = "{},events=tcp://127.0.0.1:{},replay=tcp://127.0.0.1:{}".format(vllm.url, *events.ports)
        with Router("--replica", address, "--replica", other.url) as router:
            blocks(router, 8)
            until(lambda: router.count("replica_events") == 1)
            assert predicted("/v1/completions", prompt=prompt(0, 65)) == 64
            assert [request.path for request in vllm.seen] == ["/v1/completions"]
            assert predicted("/v1/chat/completions", messages=[], cache_salt="salt") == 64
            assert (router.count("actual_hit_tokens_total"), router.count("mispredicted_tokens_total")) == (96, 32)
            assert predicted("/v1/chat/completions", messages=[]) == 0

            events.wait_for_subscriber()
            events.send(b"not", b"a batch")
            events.add(b"not msgpack")
            events.add(stored(2), live=False)
            events.add(stored(3))
            blocks(router, 16)
            events.add(stored(4), live=False)  # and nothing follows to show the gap
            blocks(router, 20)
            assert (router.count("syncs_total", vllm.url), router.count("skipped_events_total")) == (1, 1)

            events.log = {}
            events.add(stored(5), live=False, kept=False)
            events.add(stored(6))
            blocks(router, 4)

            events.log, events.next = {}, 0
            events.add(stored(7))
            events.add(stored(8))
            blocks(router, 8)
            assert router.count("syncs_total", vllm.url) == 3


@pytest.mark.parametrize("status", [403, 404])
def test_a_default_vllm_is_asked_for_its_event_addresses_and_through_tokenize(status):
    def answer(request):
        if request.path.endswith("/render"):
            return request.reply({"error": {"message": "Forbidden"}}, status)
        return request.reply({"tokens": prompt(json.loads(request.body)["seed"], 65)})

    with publishing() as events, publishing() as none, Stub(answer) as holder, Stub(answer) as other:
        for replica, ports in ((holder, events.ports), (other, none.ports)):
            source = {"endpoint": f"tcp://*:{ports[0]}", "replay_endpoint": f"tcp://*:{ports[1]}", "publisher": "zmq"}
            replica.pages["/kv_event_sources"] = json.dumps({"0": source}).encode()
        for seed in range(20):
            events.add(stored(seed), live=False)
        with Router("--replica", f"{holder.url},events=auto", "--replica", f"{other.url},events=auto") as router:
            blocks(router, 80)
            until(lambda: router.count("replica_events") == 2)
            chats = [{"messages": [], "seed": seed, "max_tokens": 1} for seed in range(20)]
            homes = [router.http.post("/v1/chat/completions", json=chat).headers["x-kvell-replica"] for chat in chats]
            assert homes == [holder.url] * 20
            refusals = sum(request.path.endswith("/render") for request in holder.seen + other.seen)
            assert 1 <= refusals == router.log().count("--enable-scale-out") <= 2


def test_a_gap_that_replay_cannot_fill_and_a_new_epoch_bring_a_snapshot():
    def show(epoch, seq, *seeds, cut=0):
        values = [{"epoch": epoch, "later": [1], "seq": seq}, *map(stored, seeds)]
        data = b"".join(map(msgspec.msgpack.encode, values))
        kvell.pages["/kv/snapshot"] = data[: len(data) - cut]
        kvell.pages["/health"] = json.dumps({"status": "ok", "epoch": epoch}).encode()

    with publishing() as events, Stub() as kvell:
        endpoint, replay = (f"tcp://*:{port}" for port in events.ports)
        kvell.pages["/server_info"] = json.dumps(
            {"kv_events": {"endpoint": endpoint, "replay_endpoint": replay}}
        ).encode()
        show("first", 1, 0, 1)
        with over(kvell) as router:
            blocks(router, 8)
            events.wait_for_subscriber()
            events.add(stored(1))  # the snapshot covers it, and a second copy would outlive the removal
            events.add(msgspec.msgpack.encode([0.0, [{"type": "BlockRemoved", "block_hashes": [8]}], 0]))
            blocks(router, 7)

            show("first", 3, 2, 3, 4)
            events.add(stored(4), live=False, kept=False)
            events.add(stored(5))
            blocks(router, 16)

            events.log = {}
            show("second", 0, 6, 7, cut=1)
            until(lambda: "without its KV events" in router.log())
            assert router.count("index_blocks") == router.count("replica_events") == 0
            assert router.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200
            show("second", 0, 6, 7)
            blocks(router, 8)


def test_an_announcement_cannot_choose_the_host():
    assert Source("tcp://elsewhere:1", "tcp://[::]:2").on_host("here") == Source("tcp://here:1", "tcp://here:2")
    assert Source("tcp://*:1").on_host("::1") == Source("tcp://[::1]:1")
    assert Source("ipc://a").on_host("127.0.0.1") == Source("ipc://a")
    for endpoint in ("ipc://a", "tcp://a:1;b", "inproc://a"):
        with pytest.raises(ValueError):
            Source(endpoint).on_host("here")


def test_an_adapter_that_the_metrics_name_has_its_own_blocks():
    def predicted(model):
        before = router.count("predicted_hit_tokens_total")
        router.http.post("/v1/completions", json={"model": model, "prompt": prompt(0, 65), "cache_salt": None})
        return router.count("predicted_hit_tokens_total") - before

    with publishing() as events, Stub(lambda request: request.reply({"cached_tokens": 0})) as vllm:
        vllm.pages["/metrics"] = b'vllm:lora_requests_info{running_lora_adapters="sql,law",waiting_lora_adapters=""} 1'
        events.add(stored(0), live=False)
        address = "{},events=tcp://127.0.0.1:{},replay=tcp://127.0.0.1:{}".format(vllm.url, *events.ports)
        with Router("--replica", address) as router:
            blocks(router, 4)
            until(lambda: predicted("law") == 0)
            assert predicted("base") == 64
