"""The status page in Chromium. These need `pip install playwright`, and a Chromium or Chrome on PATH."""

import json
import re
import shutil

import pytest

from tests.server.calls import wait_until
from tests.support.server import Server

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b> &amp;'

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no Chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def tiny(tiny_model):
    with Server("--served-model-name", MARKUP, "--max-model-len", "512", model=tiny_model) as running:
        yield running


@pytest.fixture
def visit(browser):
    """Opens a server's page. No script may fail, break the page's policy or ask anything of another address."""
    context, faults = browser.new_context(), []

    def visit(server, max_tokens=8):
        def fix_the_length(route):
            fields = {"max_tokens": max_tokens, "ignore_eos": True, "temperature": 0}
            route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

        page = context.new_page()
        page.route("**/chat/completions", fix_the_length)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: line.text.startswith("Failed to load resource") or faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        page.goto(server.url)
        return page

    yield visit
    context.close()
    assert not faults


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_second_turn_is_shown_as_cached(visit, server):
    page = visit(server)
    say(page, "What is the capital of France? Answer in one word.")
    expect(page.locator(".usage")).to_contain_text("first token in")
    say(page, "And of Italy? Answer in one word.")
    expect(page.locator(".usage").nth(1)).to_contain_text(re.compile(r"^[1-9]\d+ of \d+ prompt tokens cached \(device"))
    expect(page.locator("#saved")).to_contain_text("≈")
    expect(page.locator("#tiers tr").first).to_contain_text(re.compile(r"device\d+% · .* of .*[1-9]\d*% · "))
    expect(page.locator("#latency tr").nth(1)).to_contain_text(re.compile(r"To first token.*\d m?s"))
    expect(page.locator("#curve")).to_have_attribute("d", re.compile("^M[^a-z]+$"))  # no NaN or Infinity


def test_stop_cancels_the_request(visit, server):
    page, aborted = visit(server, max_tokens=1900), server.http.get("/status").json()["finished"]["abort"]
    say(page, "Write a very long story about a dragon, in twenty chapters.")
    expect(page.locator(".answer")).not_to_be_empty()
    page.keyboard.press("Escape")
    expect(page.get_by_text("Stopped")).to_be_visible()
    wait_until(lambda: server.http.get("/status").json()["finished"]["abort"] > aborted)


def test_markup_stays_text(visit, tiny):
    page = visit(tiny)
    chunk = {"choices": [{"delta": {"content": MARKUP, "reasoning_content": MARKUP}}]}
    events = f"data: {json.dumps(chunk)}\n\ndata: {json.dumps({'error': {'message': MARKUP}})}\n\n"
    page.route("**/chat/completions", lambda route: route.fulfill(body=events))
    say(page, MARKUP)
    for place in ("#model", ".user", ".thinking", ".answer", "#turns .bad"):
        expect(page.locator(place)).to_have_text(MARKUP)
    assert page.locator("img, b").count() == 0


def test_a_refused_message_is_given_back_and_spoils_nothing(visit, tiny):
    page = visit(tiny)
    say(page, "x" * 600)
    expect(page.locator("#turns .bad")).to_contain_text("maximum context length")
    expect(page.get_by_label("Message")).to_have_value("x" * 600)
    say(page, "Hello")
    expect(page.locator(".usage")).to_contain_text("prompt tokens cached")


def test_it_asks_for_a_key_and_works_by_keyboard(visit, tiny_model):
    def enter(text):
        page.keyboard.type(text)
        page.keyboard.press("Enter")

    with Server("--api-key", "sesame", "--max-model-len", "128", model=tiny_model) as server:
        page = visit(server)
        expect(page.get_by_label("This server needs an API key")).to_be_focused()
        expect(page.locator("#dashboard")).to_be_hidden()
        enter("barley")
        expect(page.get_by_role("alert")).to_contain_text("not one of this server's")
        enter("sesame")
        expect(page.get_by_label("Message")).to_be_focused()
        enter("Hello")
        expect(page.locator(".usage")).to_be_visible()
        page.reload()
        expect(page.locator("#state")).to_have_text("Serving")
        expect(page.locator("#turns")).to_be_empty()
        page.get_by_role("button", name="Forget key").press("Enter")
        page.reload()
        expect(page.locator("#state")).to_have_text("Locked")


def test_it_does_not_poll_while_hidden(visit, tiny):
    # A headless tab is never hidden, so the test says that it is.
    hide = """hidden => {
        Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page, polls = visit(tiny), []
    expect(page.locator("#state")).to_have_text("Serving")
    page.evaluate(hide, True)
    page.on("request", lambda request: polls.append(request.url))
    page.wait_for_timeout(2200)
    assert not polls
    with page.expect_response("**/status"):
        page.evaluate(hide, False)


def test_it_recovers_from_a_lost_connection(visit, tiny):
    page = visit(tiny)
    page.context.set_offline(True)
    expect(page.locator("#state")).to_contain_text("No answer")
    page.context.set_offline(False)
    expect(page.locator("#state")).to_have_text("Serving")


def test_it_fits_a_phone_and_follows_the_colour_scheme(visit, tiny):
    page, backgrounds = visit(tiny), set()
    page.set_viewport_size({"width": 320, "height": 640})
    say(page, "w" * 200)
    expect(page.locator(".usage")).to_be_visible()
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 320
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("() => getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
