"""`mtplxd connect`: a coding agent's set-up for the running daemon. It edits no file."""

import argparse
import json
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass

from mtplxd.cli.connection import add_connection_flags, client_from
from mtplxd.errors import MtplxError, printable

KEY_VARIABLE = "MTPLX_API_KEY"
# A long prompt on a slow machine is read in silence, and a client that gives up sends it again.
_PATIENCE_MS = 3_600_000


@dataclass(frozen=True)
class Target:
    url: str
    model: str
    context: int
    needs_key: bool

    @property
    def reply(self) -> int:
        """What an agent should keep free for a reply."""
        return min(self.context // 4, 32_000)


@dataclass(frozen=True)
class Client:
    set_up: Callable[[Target], str]
    use: str
    first_prompt: int  # roughly, in tokens


def _exports(variables: dict[str, object], key_name: str, target: Target) -> str:
    lines = [f"export {name}={shlex.quote(str(value))}" for name, value in variables.items()]
    key = f'"${KEY_VARIABLE}"' if target.needs_key else "unused"
    return "\n".join([*lines, f"export {key_name}={key}"])


def _claude(target: Target) -> str:
    aliases = (f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("OPUS", "SONNET", "HAIKU"))
    variables: dict[str, object] = {
        "ANTHROPIC_BASE_URL": target.url,
        **dict.fromkeys(("ANTHROPIC_MODEL", *aliases), target.model),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": target.reply,
        "CLAUDE_CODE_AUTO_COMPACT_WINDOW": target.context,
        "CLAUDE_CODE_ATTRIBUTION_HEADER": 0,
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": _PATIENCE_MS,
        "API_TIMEOUT_MS": _PATIENCE_MS,
    }
    return _exports(variables, "ANTHROPIC_AUTH_TOKEN", target)


def _codex(target: Target) -> str:
    import tomlkit

    provider = {"name": "mtplxd", "base_url": f"{target.url}/v1", "wire_api": "responses"}
    config = {
        "model": target.model,
        "model_provider": "mtplxd",
        "model_context_window": target.context,
        "model_auto_compact_token_limit": target.context - target.reply,
    }
    # With a heading, the provider would take in the user's own keys below it.
    inline = tomlkit.inline_table()
    inline.update(provider | ({"env_key": KEY_VARIABLE} if target.needs_key else {}))
    return f"{tomlkit.dumps(config)}model_providers.mtplxd = {inline.as_string()}"


def _opencode(target: Target) -> str:
    options = {"baseURL": f"{target.url}/v1"}
    if target.needs_key:
        options["apiKey"] = f"{{env:{KEY_VARIABLE}}}"
    model = {"name": target.model, "limit": {"context": target.context, "output": target.reply}}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"local": model}}
    config = {"model": "mtplxd/local", "small_model": "mtplxd/local"}
    return json.dumps(config | {"provider": {"mtplxd": provider}}, indent=2)


def _aider(target: Target) -> str:
    variables: dict[str, object] = {
        "OPENAI_API_BASE": f"{target.url}/v1",
        "AIDER_MODEL": f"openai/{target.model}",
        "AIDER_MAX_CHAT_HISTORY_TOKENS": target.context // 2,
        "AIDER_SHOW_MODEL_WARNINGS": "false",
    }
    set_up = _exports(variables, "OPENAI_API_KEY", target)
    return f"# The model's context is {target.context} tokens.\n{set_up}"


CLIENTS = {
    "claude": Client(_claude, "Run these lines in your shell, then run `claude`.", 26_000),
    "codex": Client(
        _codex, "Put this at the top of ~/.codex/config.toml, in place of any model lines.", 10_000
    ),
    "opencode": Client(_opencode, "Save this as opencode.json in your project.", 8_000),
    "aider": Client(_aider, "Run these lines in your shell, then run `aider`.", 2_000),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("client", type=str.lower, choices=CLIENTS, help="The agent to set up.")
    add_connection_flags(parser)


def run(args: argparse.Namespace) -> int:
    """The set-up alone goes to standard output, so that it can be redirected or evaluated."""
    client, target = CLIENTS[args.client], _target(args)
    notes = [client.use]
    if target.needs_key:
        notes.append(f"It reads the daemon's api_key from {KEY_VARIABLE}, so export that first.")
    if target.context - target.reply < client.first_prompt:
        notes.append(
            f"{args.client} opens with about {client.first_prompt:,} tokens, too many for this "
            f"model's context of {target.context:,}. Serve a model with a longer one."
        )
    print("\n".join(map(printable, notes)), file=sys.stderr)
    print(client.set_up(target))
    return 0


def _target(args: argparse.Namespace) -> Target:
    daemon = client_from(args)
    card, values = daemon.models()["data"][0], daemon.settings().values()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(str(values["host"]), str(values["host"]))
    host = f"[{host}]" if ":" in host else host
    url = daemon.address if args.url else f"http://{host}:{values['port']}"
    if not values["port"] and not args.url:
        raise MtplxError(
            f"{args.client} needs a TCP port, and the daemon has none. Restart it with "
            "`mtplxd serve --port 8000`, or first run `mtplxd settings --save port=8000`."
        )
    return Target(url, card["id"], card["context_length"], values["api_key"] is not None)
