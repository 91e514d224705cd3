"""Access control on each socket, and the refusal of input past a limit."""

import gzip
import json
import socket
import stat

import openai
import pytest

from mtplxd.api import limits
from mtplxd.api.http.listening import listen
from mtplxd.client import MTPLXClient
from mtplxd.errors import MtplxError, UsageError
from mtplxd.host.logs import configure_logging
from mtplxd.schema.routes import CHAT, EVENTS
from mtplxd.settings import Settings, load_settings
from tests.support.daemon import HELLO, running_daemon, wait_until

CHANGE = {"draft_block_size": 1}
KEY = "k3y-of-this-test"


def test_the_socket_is_private_and_tcp_is_off_by_default(model):
    with running_daemon(model.load) as daemon:
        assert stat.S_IMODE(daemon.socket.stat().st_mode) == 0o600
        assert daemon.url is None
        # As `curl -d` sends it.
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        assert daemon.fetch("POST", "/settings", CHANGE, form).status == 200
    assert not daemon.socket.exists()


def test_a_web_page_cannot_drive_the_daemon(daemon):
    for headers, status in [
        ({"Host": "rebound.example"}, 403),
        ({"Host": "localhost.rebound.example:80"}, 403),
        ({"Host": "rebound.example@localhost"}, 403),
        ({"Host": "[::1"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Content-Type": "text/plain"}, 415),
    ]:
        reply = daemon.fetch("POST", "/settings", CHANGE, headers, tcp=True)
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (status, None)
    assert daemon.client.settings().draft_block_size == "auto"
    for host in ("localhost", "LOCALHOST:1", "127.0.0.1:1", "[::1]:1"):
        headers = {"Host": host, "Content-Type": "application/json; charset=utf-8"}
        assert daemon.fetch("POST", "/settings", CHANGE, headers, tcp=True).status == 200


def test_the_origins_that_are_named_may_call_and_no_others(model):
    allowed = ["App://notes.example/", "http://localhost:*", "chrome-extension://*"]
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-api-key",
    }
    with running_daemon(model.load, port=0, api_key=KEY, allowed_origins=allowed) as daemon:

        def call(method, origin, **headers):
            headers |= {"Origin": origin, "Sec-Fetch-Site": "cross-site"}
            return daemon.fetch(method, CHAT, {"messages": HELLO}, headers, tcp=True)

        for origin in ("app://notes.example", "http://localhost:3000", "chrome-extension://abc"):
            replies = [
                call("OPTIONS", origin, **asking),
                call("POST", origin, Authorization=f"Bearer {KEY}"),
                call("POST", origin, **asking),
            ]
            assert [reply.status for reply in replies] == [204, 200, 401]
            assert {reply.headers["Access-Control-Allow-Origin"] for reply in replies} == {origin}
            assert replies[0].headers["Access-Control-Allow-Headers"] == "x-api-key"
        for origin in ("app://notes.example.org", "http://localhost.example", "null", ""):
            reply = call("OPTIONS", origin, **asking)
            assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (403, None)


@pytest.mark.parametrize("origins", ["*", "https://*", "notes.example", "http://a/b", "null"])
def test_origins_that_are_too_wide_or_are_none_are_refused(origins):
    with pytest.raises(UsageError, match=r"allowed.origins"):
        load_settings(allowed_origins=origins).check_listening()


def test_tcp_needs_the_key_which_no_log_or_reply_shows(model, capsys):
    configure_logging(daemon=True)
    with running_daemon(model.load, port=0, api_key=KEY) as daemon:
        with pytest.raises(openai.AuthenticationError):
            daemon.openai(tcp=True, api_key=KEY[:-1]).models.list()
        for headers in ({}, {"Authorization": KEY}, {"Authorization": "Bearer é"}):
            assert daemon.fetch("GET", "/health", headers=headers, tcp=True).status == 401
        assert MTPLXClient(url=daemon.url, api_key=KEY).health().status == "ready"
        secret = [{"role": "user", "content": "a private question"}]
        reply = daemon.openai(True, KEY).chat.completions.create(model="x", messages=secret)
        shown = daemon.fetch("PATCH", "/settings", {"api_key": KEY}).text
        for path in ("/settings", "/v1/mtplx/stats", "/metrics", "/openapi.json"):
            shown += daemon.fetch("GET", path).text
    log = capsys.readouterr().err
    assert KEY not in shown + log
    assert "private question" not in shown + log
    finished = [r for r in map(json.loads, log.splitlines()) if r["event"] == "request finished"]
    assert [record["request_id"] for record in finished] == [reply.id]


def test_listening_off_loopback_without_a_key_is_refused():
    with pytest.raises(UsageError, match="api_key"), listen(Settings(host="0.0.0.0", port=0)):
        pytest.fail("it listened")


def test_a_port_in_use_is_named_and_the_socket_released(home):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(MtplxError, match=f"port {port}: Address"), listen(Settings(port=port)):
            pytest.fail("it listened")
    assert not (home / "mtplxd.sock").exists()


def test_bodies_that_are_not_sound_json_get_a_400(daemon):
    def nested(levels):
        return b'{"prompt": "a", "x": ' + b"[" * (levels - 1) + b"]" * (levels - 1) + b"}"

    for body, cause in [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "NaN"),
        (b'{"prompt": "a", "temperature": 1e999}', "temperature"),
        (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b"[]", "JSON object"),
        (nested(limits.NESTING + 1), "nested"),
        (nested(100_000), "nested"),
    ]:
        reply = daemon.fetch("POST", "/v1/completions", body)
        assert reply.status == 400
        assert cause in reply.json["error"]["message"]
    assert daemon.fetch("POST", "/v1/completions", nested(limits.NESTING)).status == 200
    assert daemon.fetch("POST", "/v1/completions", b'\xef\xbb\xbf{"prompt": "a"}').status == 200


def test_a_body_over_the_limit_gets_a_413_however_it_is_sent(daemon):
    body = b'{"prompt": "a"}'.ljust(limits.TEXT_BYTES)
    assert daemon.fetch("POST", "/v1/completions", body).status == 200
    for data, headers in [
        (None, {"Content-Length": str(2**40)}),
        (body + b" ", {}),
        (b'{"prompt": [' + b"1," * limits.JSON_MARKS + b"1]}", {}),
        (iter([body, b" "]), {}),
        (gzip.compress(body.ljust(limits.BODY_BYTES + 1)), {"Content-Encoding": "gzip"}),
        (gzip.compress(body + b" "), {"Content-Encoding": "gzip"}),
    ]:
        reply = daemon.fetch("POST", "/v1/completions", data, headers)
        assert (reply.status, reply.json["error"]["code"]) == (413, "request_too_large")


@pytest.mark.parametrize("framing", ["Transfer-Encoding: chunked\r\n\r\n", "", "\r\n"])
def test_malformed_http_is_logged_without_its_text(daemon, capsys, framing):
    configure_logging(daemon=False)
    connection = daemon.send("GET", "/health")
    connection.getresponse().read()
    with connection.sock as peer:
        peer.sendall(f'POST {CHAT} HTTP/1.1\r\nHost: x\r\n{framing}{{"a secret"}}\r\n'.encode())
        assert b" 400 " in peer.recv(100)
    log = capsys.readouterr().err
    assert ("request refused" in log, "secret" in log) == (True, False)


def test_the_key_in_the_config_file_goes_to_no_other_machine(home, monkeypatch):
    def key_for(host):  # Nothing is sent.
        request = MTPLXClient(url=f"http://{host}:8000")._request("GET", "/health", None)
        return request.headers.get("Authorization")

    (home / "config.toml").write_text(f'api_key = "{KEY}"\nhost = "own.example"')
    keys = [key_for(host) for host in ("localhost", "[::1]", "own.example", "other.example")]
    assert keys == [*[f"Bearer {KEY}"] * 3, None]
    monkeypatch.setenv("MTPLX_API_KEY", "theirs")
    assert key_for("other.example") == "Bearer theirs"


def test_a_body_that_never_arrives_times_out(daemon, monkeypatch):
    monkeypatch.setattr(limits, "CLIENT_SECONDS", 0.05)
    assert daemon.fetch("POST", CHAT, None, {"Content-Length": "10"}).status == 408


def test_wrong_routes_and_methods_get_openai_errors(daemon):
    missing = daemon.fetch("POST", "/chat/completions", {"messages": HELLO})
    assert missing.status == 404
    assert set(missing.json["error"]) == {"message", "type", "param", "code"}
    assert "/v1" in missing.json["error"]["message"]
    for path, advice in [
        ("/api/embed", "Use /v1/embeddings"),
        ("/v2/rerank", "or /v1/rerank"),
        ("/v1/audio/speech", "another server"),
        ("/v1/v1/messages", "without"),
    ]:
        message = daemon.fetch("POST", path, {}).json["error"]["message"]
        assert advice in message
        assert "ending in /v1" not in message
    wrong = daemon.fetch("GET", CHAT)
    assert (wrong.status, wrong.headers["Allow"]) == (405, "POST")


def test_event_streams_are_bounded_and_their_slots_come_back(model, monkeypatch):
    monkeypatch.setattr(limits, "EVENT_STREAMS", 1)
    with running_daemon(model.load) as daemon:
        first = daemon.client.events()
        next(first)
        assert daemon.fetch("GET", EVENTS).status == 429
        first.close()
        wait_until(lambda: daemon.send("GET", EVENTS).getresponse().status == 200)
