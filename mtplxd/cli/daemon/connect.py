"""`mtplxd connect`: prints a coding agent's set-up for the running daemon."""

import hmac
import json
import secrets
import shlex
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass

import tomlkit

from mtplxd.client import MTPLXClient
from mtplxd.errors import MtplxError
from mtplxd.host.terminal import note
from mtplxd.paths import read_user_text, state_dir, write_atomically

KEY_VARIABLE = "MTPLX_API_KEY"
# A long prompt on a slow machine is prefilled in silence, and an agent that gives up resends it.
_TIMEOUT_MS = 3_600_000


@dataclass(frozen=True)
class Endpoint:
    """The daemon's address and model, as an agent needs to know them."""

    url: str
    model: str
    context: int
    key: str | None  # None: the daemon's api_key, which is read from a variable and never printed
    sees: bool = False

    @property
    def reply_tokens(self) -> int:
        """What an agent should keep free for a reply."""
        return min(self.context // 4, 32_000)


@dataclass(frozen=True)
class Agent:
    """A coding agent, and how to set it up."""

    set_up: Callable[[Endpoint], str]
    instruction: str
    first_prompt_tokens: int  # roughly


def _exports(variables: dict[str, object], key_name: str, endpoint: Endpoint) -> str:
    lines = [f"export {name}={shlex.quote(str(value))}" for name, value in variables.items()]
    key = endpoint.key or f'"${KEY_VARIABLE}"'
    return "\n".join([*lines, f"export {key_name}={key}"])


def _claude(endpoint: Endpoint) -> str:
    aliases = (f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("OPUS", "SONNET", "HAIKU"))
    variables: dict[str, object] = {
        "ANTHROPIC_BASE_URL": endpoint.url,
        **dict.fromkeys(("ANTHROPIC_MODEL", *aliases), endpoint.model),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": endpoint.reply_tokens,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": endpoint.context,
        "CLAUDE_CODE_AUTO_COMPACT_WINDOW": endpoint.context,
        "CLAUDE_CODE_ATTRIBUTION_HEADER": 0,
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": _TIMEOUT_MS,
        "API_TIMEOUT_MS": _TIMEOUT_MS,
    }
    return _exports(variables, "ANTHROPIC_AUTH_TOKEN", endpoint)


def _codex(endpoint: Endpoint) -> str:
    provider = {"name": "mtplxd", "base_url": f"{endpoint.url}/v1", "wire_api": "responses"}
    config = {
        "model": endpoint.model,
        "model_provider": "mtplxd",
        "model_context_window": endpoint.context,
        "model_auto_compact_token_limit": endpoint.context - endpoint.reply_tokens,
        "web_search": "disabled",  # It would be the server's to run, and the daemon refuses it.
    }
    # With a heading, the provider would take in the user's own keys below it.
    inline = tomlkit.inline_table()
    bearer = {"http_headers": {"Authorization": f"Bearer {endpoint.key}"}}
    inline.update(provider | (bearer if endpoint.key else {"env_key": KEY_VARIABLE}))
    return f"{tomlkit.dumps(config)}model_providers.mtplxd = {inline.as_string()}"


def _opencode(endpoint: Endpoint) -> str:
    options = {"baseURL": f"{endpoint.url}/v1", "apiKey": endpoint.key or f"{{env:{KEY_VARIABLE}}}"}
    model: dict[str, object] = {
        "name": endpoint.model,
        "limit": {"context": endpoint.context, "output": endpoint.reply_tokens},
    }
    if endpoint.sees:  # Otherwise OpenCode drops images itself.
        model |= {
            "attachment": True,
            "modalities": {"input": ["text", "image"], "output": ["text"]},
        }
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"local": model}}
    config = {"model": "mtplxd/local", "small_model": "mtplxd/local"}
    return json.dumps(config | {"provider": {"mtplxd": provider}}, indent=2)


def _aider(endpoint: Endpoint) -> str:
    variables: dict[str, object] = {
        "OPENAI_API_BASE": f"{endpoint.url}/v1",
        "AIDER_MODEL": f"openai/{endpoint.model}",
        "AIDER_MAX_CHAT_HISTORY_TOKENS": endpoint.context // 2,
        "AIDER_SHOW_MODEL_WARNINGS": "false",
    }
    set_up = _exports(variables, "OPENAI_API_KEY", endpoint)
    return f"# The model's context is {endpoint.context} tokens.\n{set_up}"


AGENTS = {
    "claude": Agent(_claude, "Run these lines in your shell, then run `claude`.", 26_000),
    "codex": Agent(
        _codex,
        "Put this at the top of ~/.codex/config.toml, in place of any model and web_search lines.",
        10_000,
    ),
    "opencode": Agent(_opencode, "Save this as opencode.json in your project.", 8_000),
    "aider": Agent(_aider, "Run these lines in your shell, then run `aider`.", 2_000),
}


def run(args: Namespace) -> None:
    """Only the set-up goes to standard output, so that it can be redirected or evaluated."""
    agent, endpoint = AGENTS[args.client], _endpoint(args)
    note(agent.instruction)
    if not endpoint.key:
        note(f"It reads the daemon's api_key from {KEY_VARIABLE}, so export that first.")
    if endpoint.context - endpoint.reply_tokens < agent.first_prompt_tokens:
        note(
            f"{args.client} opens with about {agent.first_prompt_tokens:,} tokens, too many for "
            f"this model's context of {endpoint.context:,}. Serve a model with a longer one."
        )
    print(agent.set_up(endpoint))


def _endpoint(args: Namespace) -> Endpoint:
    daemon = MTPLXClient(args.socket, url=args.url)
    card, values = daemon.models()["data"][0], daemon.settings().values()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(str(values["host"]), str(values["host"]))
    host = f"[{host}]" if ":" in host else host
    url = daemon.address if args.url else f"http://{host}:{values['port']}"
    if not values["port"] and not args.url:
        raise MtplxError(
            f"{args.client} needs a TCP port, and the daemon has none. Restart it with "
            "`mtplxd serve --port 8000`, or first run `mtplxd settings --save port=8000`."
        )
    key = None if values["api_key"] else _own_key(args.client)
    sees = "vision" in card.get("capabilities", ())
    return Endpoint(url, card["id"], card["context_length"], key, sees)


def _own_key(agent: str) -> str:
    """A key that keeps an agent's cached text from other users. Each agent has its own."""
    if not (file := state_dir() / "connect-secret").exists():
        write_atomically(file, secrets.token_hex(32))
    secret = read_user_text(file).strip().encode()
    return f"mtplxd-{hmac.digest(secret, agent.encode(), 'sha256').hex()[:32]}"
