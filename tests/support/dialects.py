"""The `anthropic` client for a running daemon, and chat's tools in the other two dialects."""

import json

import anthropic


def anthropic_client(daemon, **credential):
    return anthropic.Anthropic(
        base_url=daemon.url or "http://localhost",
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(transport=_transport(daemon), trust_env=False),
        **credential or {"api_key": "unused"},
    )


def _transport(daemon):
    import httpx2

    return httpx2.HTTPTransport(uds=None if daemon.url else str(daemon.socket))


def messages_tools(tools):
    functions = (tool["function"] for tool in tools)
    return [{"name": each["name"], "input_schema": each["parameters"]} for each in functions]


def responses_tools(tools):
    return [{"type": "function", **tool["function"]} for tool in tools]


def named_events(stream):
    """Each event's data, once its name has been checked against its type."""
    events = []
    for frame in filter(None, stream.split("\n\n")):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
