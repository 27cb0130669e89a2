"""The routing policy, on a clock that the tests move."""

import random
from collections import Counter

import pytest
from msgspec.msgpack import encode

from kvell.router import PrefixIndex
from kvell.router.hashing import ids_from_text
from kvell.router.policy import EVENT_LAG_SECONDS, Policy


def prompt(name, length=1025):
    return [name * 10_000 + place for place in range(length)]


class Router(Policy):
    def __init__(self, seed=0, **options):
        self.now = 0.0
        super().__init__(PrefixIndex(), lambda: self.now, seed=seed, **options)

    def tell(self, node, tokens, medium="GPU", salt=None):
        blocks = len(tokens) // 32
        hashes = [hash((*tokens[: 32 * (depth + 1)], bool(salt))) for depth in range(blocks)]
        extras = [[salt] if salt else None, *[None] * (blocks - 1)]
        event = ["BlockStored", hashes, None, tokens[: 32 * blocks], 32, None, medium, None, extras]
        self.index.apply(node, encode([0.0, [event]]))

    def serve(self, ids, nodes, seconds=1.0, cached_tokens=None, **options):
        booking = self.route(ids, nodes, **options)
        self.now += seconds
        booking.first_token()
        booking.finish(cached_tokens)
        self.now += EVENT_LAG_SECONDS
        return booking


def test_the_longest_prefix_wins_and_then_the_best_layer():
    router = Router()
    router.tell("a", prompt(1, 256))
    router.tell("b", prompt(1), "STORAGE")
    router.tell("c", prompt(1), "CPU")
    router.tell("c", prompt(1, 64))
    booking = router.serve(prompt(1), "abcd")
    assert (booking.node, booking.cached_tokens, booking.hit) == ("c", 1024, (64, 960, 0))
    assert router.serve(prompt(1), "abd").node == "b"


def test_only_the_same_salt_is_a_hit():
    router = Router()
    router.tell("a", prompt(1), salt="x")
    assert [router.serve(prompt(1), "a", salt=salt).cached_tokens for salt in ("x", "y", None)] == [1024, 0, 0]


def test_ties_are_broken_at_random():
    assert {Router(seed).route(prompt(1), "abc").node for seed in range(30)} == set("abc")


def test_a_burst_of_different_prompts_is_spread_evenly():
    router = Router()
    assert Counter(router.route(prompt(name), "abc").node for name in range(12)) == dict.fromkeys("abc", 4)


def test_a_burst_with_one_prefix_stays_together_before_any_event():
    router = Router()
    bookings = [router.route(prompt(1) + prompt(name, 20), "abc") for name in range(4)]
    assert len({booking.node for booking in bookings}) == 1
    assert [booking.cached_tokens for booking in bookings] == [0, 1024, 1024, 1024]


def test_a_long_queue_outweighs_a_hit_until_it_has_been_worked_off():
    router = Router()
    router.tell("a", prompt(1))
    ahead = router.route(prompt(2, 30_000), "a")
    probe = router.route(prompt(1), "ab")
    probe.abort()
    ahead.first_token()
    assert (probe.node, router.route(prompt(1), "ab").node) == ("b", "a")


def test_a_node_that_hangs_is_avoided():
    router = Router()
    router.tell("a", prompt(1))
    router.route(prompt(2, 100), "a")
    router.now += 120
    assert router.route(prompt(1), "ab").node == "b"


def test_an_answer_that_is_not_streamed_does_not_look_like_a_hang_or_a_slow_node():
    router = Router()
    router.tell("a", prompt(1))
    speed, booking = router.prefill_speed("a"), router.route(prompt(2), "a", streamed=False)
    router.now += 120
    assert router.route(prompt(1), "ab").node == "a"
    booking.finish(0)
    assert router.prefill_speed("a") == pytest.approx(speed)


def test_provisional_blocks_go_at_once_on_an_error_and_soon_after_an_answer():
    router = Router()
    router.tell("a", prompt(9))
    router.route(prompt(1), "a").abort()
    for pause, cached_tokens in (0, 0), (0, 1024), (EVENT_LAG_SECONDS, 0):
        router.now += pause
        booking = router.route(prompt(1), "a")
        booking.finish()
        assert booking.cached_tokens == cached_tokens


def test_a_node_without_events_is_routed_by_a_bounded_history():
    router = Router(history_tokens=1024 + 256)
    home = router.serve(prompt(1), "abc").node
    assert [router.serve(prompt(1), "abc").node for _ in range(5)] == [home] * 5
    router.serve(prompt(2), home)
    assert router.serve(prompt(1), home).cached_tokens == 256


def test_text_is_routed_by_history_even_among_nodes_with_events():
    router, text = Router(), "Grüß Gott \ud800" * 300
    for node in "abc":
        router.tell(node, prompt(1))
    home = router.serve(ids_from_text(text), "abc", exact=False).node
    again = router.serve(ids_from_text(text + "and more"), "abc", exact=False)
    assert again.node == home and again.cached_tokens > 1000


def test_others_traffic_counts_and_our_own_counts_once():
    router = Router()
    router.route(prompt(1), "a").first_token()
    router.route(prompt(1), "b").first_token()
    router.report("a", running=1, waiting=0)
    nodes = set()
    for _ in range(20):
        (booking := router.route(prompt(2), "ab")).abort()
        nodes.add(booking.node)
    assert nodes == set("ab")
    router.report("a", running=1, waiting=20)
    assert [router.route(prompt(name), "ab").node for name in (3, 4)] == ["b", "b"]


def test_speeds_are_learned_and_the_faster_node_gets_more():
    router = Router()
    for name in range(40):
        router.serve(prompt(name), "a", seconds=0.1)
        router.serve(prompt(name), "b", seconds=0.4)
    assert router.prefill_speed("a") == pytest.approx(10_000, rel=0.2)
    assert router.prefill_speed("b") == pytest.approx(2_500, rel=0.2)
    counts = Counter(router.route(prompt(name), "ab").node for name in range(100, 150))
    assert counts["a"] > 3 * counts["b"] > 0


def test_a_hit_that_was_not_foreseen_does_not_make_a_node_look_fast():
    router = Router()
    for name in range(20):
        router.serve(prompt(name), "a", seconds=0.033, cached_tokens=1024)
    assert router.prefill_speed("a") == pytest.approx(1000, rel=0.05)


def test_a_dropped_node_starts_afresh():
    router = Router()
    router.tell("a", prompt(1))
    booking = router.route(prompt(1), "a")
    router.drop("a")
    booking.finish()
    assert router.in_flight("a") == 0 and router.route(prompt(1), "a").cached_tokens == 0


@pytest.mark.parametrize("seed", range(5))
def test_the_books_balance_after_any_order_of_calls(seed):
    rng, router, bookings = random.Random(seed), Router(history_tokens=128), []
    for _ in range(400):
        router.now += rng.choice([0, 0.01, 3])
        options = {"exact": rng.random() < 0.7, "streamed": rng.random() < 0.7, "max_tokens": rng.choice([None, 1, 9])}
        bookings.append(router.route(prompt(rng.randrange(3), rng.randrange(200)), rng.sample("abc", 2), **options))
        assert bookings[-1].seconds > 0
        for booking in rng.choices(bookings[-8:], k=2):
            rng.choice([booking.first_token, booking.finish, booking.abort])()
        if rng.random() < 0.05:
            router.drop(rng.choice("abc"))
        if rng.random() < 0.05:
            router.tell(rng.choice("abc"), prompt(rng.randrange(3), 64))
    for booking in bookings:
        booking.finish(rng.randrange(300))
    for node in "abc":
        assert router.in_flight(node) == 0
        router.drop(node)
    assert len(router._guessed) == len(router.index) == 0
