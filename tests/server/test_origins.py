import subprocess

from tests.server.calls import CHAT
from tests.support.server import KVELL, Server


def preflight(server, origin):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization, x-api-key"}
    return server.http.options(CHAT, headers={"origin": origin, **asked}).headers.get("access-control-allow-origin")


def test_no_origin_is_allowed_by_default(server):
    assert preflight(server, "http://localhost:3000") is None


def test_named_origins_pass_a_preflight_without_a_key_and_can_read_errors(tiny_model):
    flags = ["--allowed-origins", "http://localhost:3000/,https://A.test:443", "--allowed-origins", '["app://b"]']
    with Server(*flags, "--api-key", "secret", model=tiny_model) as server:
        for origin in ("http://localhost:3000", "https://a.test", "app://b"):
            assert preflight(server, origin) == origin
        assert preflight(server, "http://localhost:3001") is None
        refused = server.http.post("/v1/messages", json={}, headers={"origin": "app://b"})
        assert refused.headers["access-control-allow-origin"] == "app://b"
        assert (refused.status_code, refused.json()["error"]["type"]) == (401, "authentication_error")


def test_an_origin_that_could_never_match_is_refused(tiny_model):
    command = [*KVELL, "serve", tiny_model, "--port", "0", "--allowed-origins", "localhost:3000"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode
    assert "--allowed-origins" in result.stderr
