"""Every subcommand and its flags.

A subcommand's own module is imported only once its flags are read, which keeps `--help` quick.
"""

import argparse
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from mtplxd.cli.parser import SWITCH

if TYPE_CHECKING:
    from mtplxd.settings import Settings

CHAT_HELP = (
    "/new forgets the conversation, Ctrl-C stops a reply, /exit or Ctrl-D leaves.",
    "Alt-Enter, or \\ and Enter, starts a new line. A paste is one message.",
    "Up and Ctrl-R bring back earlier messages.",
    "/image FILE attaches an image to the next message.",
    "/model lists the daemon's models, and /model NAME or /model NUMBER chooses one.",
    "/think and /think off switch a reasoning model's thinking.",
)
_SEED = "One seed gives one text, at every depth."
_LONGEST_PROMPT = 10**7
# The settings that mean nothing to one reply from an engine in the command's own process.
_DAEMON_SETTINGS = (
    *("models", "socket", "host", "port", "api_key", "api_key_file", "allowed_origins"),
    *("idle_unload_seconds", "prefix_cache_bytes", "disk_cache_bytes"),
)
_MEASURED_SETTINGS = (
    *("model", "head", "quantize", "kv_bits", "draft_lm_head", "trust_remote_code"),
    *("draft_top_p", "temperature", "top_p", "top_k", "min_p", "thinking", "socket"),
)


def _generate(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", metavar="PROMPT", help="The prompt, or - to read it from standard input.")
    add("--image", action="append", default=[], metavar="FILE", help="Attach an image.")
    add("--max-tokens", type=int, metavar="N", help="Default: the context that remains.")
    add("--seed", type=int, metavar="N", help=_SEED)
    add("--stop", action="append", default=[], metavar="TEXT", help="End before this text.")
    add("--raw", action="store_true", help="Continue the prompt, with no chat template.")
    add("--ignore-eos", action="store_true", help="Go on past the model's end token.")
    add("--trace", metavar="FILE", help="Write one line of JSON for each round.")
    _add_json_flag(parser)
    add_settings_flags(parser, without=_DAEMON_SETTINGS)


def _models(parser: ArgumentParser) -> None:
    about_id = "A hub id, which may end in @REVISION."
    _add_json_flag(parser)
    _add_socket_flag(parser)
    verbs = parser.add_subparsers(metavar="VERB", help="With none, it lists the models.")
    listing = verbs.add_parser("list", aliases=["ls"], help="List the models")
    _add_json_flag(listing, default=SUPPRESS)
    _add_socket_flag(listing, default=SUPPRESS)
    pull = verbs.add_parser("pull", help="Download a model with its drafter")
    pull.set_defaults(handler="models:pull")
    pull.add_argument("id", metavar="ID", help=about_id)
    add_settings_flags(pull, only=("head", "trust_remote_code"))
    about = "Delete a downloaded model or drafter, after asking"
    remove = verbs.add_parser("remove", aliases=["rm"], help=about)
    remove.set_defaults(handler="models:remove")
    remove.add_argument("id", metavar="ID", help=f"{about_id} Without one, every revision goes.")
    remove.add_argument("-y", "--yes", action="store_true", help="Do not ask.")
    _add_socket_flag(remove, default=SUPPRESS)


def _use(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="A hub id, which is downloaded if need be, or a folder.")
    add("--save", action="store_true", help="Keep it, in config.toml.")
    _add_socket_flag(parser)


def _chat(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("message", nargs="?", help="Answer this and end. Piped input is added; - is that alone.")
    add("--model", metavar="NAME", help="One of the daemon's models. Default: its default.")
    add("--system", metavar="TEXT", help="A system message to begin with.")
    add("--image", action="append", default=[], metavar="FILE", help="Attach an image.")
    add("--max-tokens", type=int, metavar="N", help="The longest reply.")
    add("--temperature", type=float, metavar="T", help="Default: the daemon's.")
    add("--seed", type=int, metavar="N", help=_SEED)
    add("--draft-block-size", "--depth", type=int, metavar="N", help="Default: the daemon's.")
    add("--thinking", action=argparse.BooleanOptionalAction, help="Default: the daemon's.")
    add("--thinking-budget", type=int, metavar="N", help="The most tokens of thinking.")
    add("--plain", action="store_true", help="Show replies as written, not as Markdown.")
    add("--no-history", action="store_true", help="Neither read nor write the history file.")
    add_connection_flags(parser)
    parser.epilog = " ".join(CHAT_HELP)


def _connect(parser: ArgumentParser) -> None:
    agents = "claude", "codex", "opencode", "aider"
    parser.add_argument("client", type=str.lower, choices=agents, help="The agent to set up.")
    add_connection_flags(parser)


def _status(parser: ArgumentParser) -> None:
    add_connection_flags(parser)
    _add_json_flag(parser)


def _settings(parser: ArgumentParser) -> None:
    about = "All are applied or none. KEY= or KEY=null undoes a live change."
    parser.add_argument("changes", nargs="*", metavar="KEY=VALUE", help=about)
    parser.add_argument(
        "--save",
        action="store_true",
        help="Also write the changes to config.toml; given none, the daemon's live changes. "
        "This takes any setting, and works with no daemon running.",
    )
    _status(parser)


def _tune(parser: ArgumentParser) -> None:
    _add_list(parser, "--depths", 0, 64, "1,2,3", "The depths to compare with plain decoding")
    _add_prompts_flag(parser)
    add = parser.add_argument
    add("--dry-run", action="store_true", help="Say what would run; load no weights.")
    add("--max-fans", action="store_true", help="Pin the fans with thermalforge while measuring.")
    _add_measuring_flags(parser, max_tokens=128, least_repeats=2)


def _bench(parser: ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)

    grid = _verb(benchmarks, "depth-grid", "Speed at every depth and under the policy")
    _add_list(grid, "--depths", 0, 64, None, "The fixed depths to measure")
    about = "Lengths to which prompts are padded; 0 leaves them"
    _add_list(grid, "--contexts", 0, _LONGEST_PROMPT, "0,2048", about)
    _add_prompts_flag(grid)
    about = "How many of the built-in code and prose prompts to use"
    _add_number(grid, "--prompts-per-kind", 1, 6, 2, about)
    _add_measuring_flags(grid, max_tokens=128)

    about = "Prefill and decode speed and memory, with the drafter and without"
    prefill = _verb(benchmarks, "prefill", about)
    _add_list(prefill, "--lengths", 1, _LONGEST_PROMPT, "512,2048,4096", "Prompt lengths in tokens")
    _add_measuring_flags(prefill, max_tokens=64)

    many = _verb(benchmarks, "concurrency", "Total speed and latency by number of clients")
    _add_list(many, "--clients", 1, 64, "1,2,4,8", "How many send requests at once")
    _add_prompts_flag(many)
    _add_measuring_flags(many, "draft_block_size", "context_drafts", "max_running_requests")

    about = "The controller beside every fixed depth, on simulated machines"
    policies = _verb(benchmarks, "policies", about)
    about = "Simulate this profile of tune's, or with no FILE all that it has stored."
    policies.add_argument("--profile", nargs="?", const="", metavar="FILE", help=about)
    _add_number(policies, "--tokens", 400, 10**6, 2400, "The tokens for each client")
    _add_number(policies, "--seed", 0, 10**8, 0, "The seed of the text and the noise")
    about = "Simulate 2 to 16 requests at once instead."
    policies.add_argument("--batches", action="store_true", help=about)
    _add_json_flag(policies)

    grid.set_defaults(handler="bench:depth_grid")
    prefill.set_defaults(handler="bench:prefill")
    many.set_defaults(handler="bench:concurrency")
    policies.set_defaults(handler="policies:run")


def _inspect(parser: ArgumentParser) -> None:
    about = "A hub id or a folder. By default, the model in the settings."
    parser.add_argument("checkpoint", nargs="?", metavar="MODEL", help=about)
    _add_json_flag(parser)
    add_settings_flags(parser, only=("model", "head", "quantize", "kv_bits", "trust_remote_code"))


def _train_head(parser: ArgumentParser) -> None:
    about = "A new folder for the head, or that of an interrupted run."
    parser.add_argument("--out", required=True, metavar="DIR", help=about)
    about = "Plain text or JSON Lines to train on. Default: text that the model writes."
    parser.add_argument("--data", metavar="FILE", help=about)
    count, minutes, rows = _number(1, 10**9), _number(0.01, 10**9), _number(1, 1024)
    for flag, kind, about in (
        ("--tokens", count, "Text to gather. Default: 400000 on a CPU, 50000000 on a GPU."),
        ("--write-minutes", minutes, "Stop gathering text after this long. Default: 15."),
        ("--steps", count, "Training steps. Default: eight passes over the text."),
        ("--train-minutes", minutes, "Finish training within this long. Default: 20."),
        (
            "--batch-size",
            rows,
            "Rows of 512 tokens in a step. Default: 2 on a CPU, up to 32 on a GPU.",
        ),
        ("--seed", _number(0, 10**9), "Seed of the text and the weights. Default: 0."),
    ):
        parser.add_argument(flag, type=kind, metavar="N", help=about)
    _add_json_flag(parser)
    add_settings_flags(parser, only=("model", "trust_remote_code"))


def _service(parser: ArgumentParser) -> None:
    verbs = parser.add_subparsers(dest="verb", metavar="VERB", required=True)
    for name, summary in {
        "install": "Write the service with these flags and your MTPLX_* variables, and start it",
        "uninstall": "Stop and remove the service; config, state and models stay",
        "start": "Start the service",
        "stop": "Stop the service until the next start or login",
        "restart": "Restart the service, which reads config.toml again",
        "status": "Say whether the service is installed and its daemon answers",
        "logs": "Show the service's log",
    }.items():
        verb = _verb(verbs, name, summary)
        verb.add_argument(
            "--manager", choices=("launchd", "systemd"), help="The default is this system's."
        )
        if name == "logs":
            verb.add_argument("-n", "--lines", type=int, default=100, help="How many to show.")
            verb.add_argument("-f", "--follow", action="store_true", help="Wait for more.")
        else:
            _add_json_flag(verb)
        if name == "install":
            verb.add_argument("--dry-run", action="store_true", help="Only print the file.")
            add_settings_flags(verb)


def _doctor(parser: ArgumentParser) -> None:
    about = "Also load the model, and measure exactness, acceptance, speed and memory."
    parser.add_argument("--self-test", action="store_true", help=about)
    _add_json_flag(parser)
    add_settings_flags(parser)


def add_settings_flags(
    parser: ArgumentParser, only: Collection[str] | None = None, without: Collection[str] = ()
) -> None:
    """Add a flag for each setting. Values stay text until the settings model checks them."""
    from mtplxd.settings import Settings
    from mtplxd.settings.loading import flag_name
    from mtplxd.settings.model import allowed_values

    about = "Each is also an MTPLX_* variable and a key of config.toml."
    add = parser.add_argument_group("settings", about).add_argument
    for name, field in Settings.model_fields.items():
        if name in without or (only is not None and name not in only):
            continue
        flag, dest = flag_name(name), f"setting_{name}"
        if field.annotation in (bool, bool | None):
            add(flag, dest=dest, nargs="?", const="on", metavar=SWITCH, help=field.description)
            add(
                flag_name(f"no_{name}"), dest=dest, action="store_const", const="off", help=SUPPRESS
            )
        else:
            aliases = ["--depth"] if name == "draft_block_size" else []
            about = f"{field.description} Takes {allowed_values(name)}."
            add(flag, *aliases, dest=dest, metavar="VALUE", help=about)


def flags_from(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given as flags, as they were typed."""
    given = {key: value for key, value in vars(args).items() if value is not None}
    return {key.removeprefix("setting_"): given[key] for key in given if key.startswith("setting_")}


def settings_from(args: argparse.Namespace) -> "Settings":
    from mtplxd.settings import load_settings

    return load_settings(**flags_from(args))


def add_connection_flags(parser: ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    _add_socket_flag(where)
    where.add_argument("--url", help="Use TCP instead. The key comes from MTPLX_API_KEY.")


def _add_socket_flag(parser: "argparse._ActionsContainer", default: str | None = None) -> None:
    about = "The daemon's socket, if not the usual one."
    parser.add_argument("--socket", metavar="PATH", default=default, help=about)


def _add_json_flag(parser: ArgumentParser, default: object = False) -> None:
    about = "Print only JSON on standard output."
    parser.add_argument("--json", action="store_true", default=default, help=about)


def _add_prompts_flag(parser: ArgumentParser) -> None:
    def prompts(file: str) -> object:
        from mtplxd.paths import absolute
        from mtplxd.tuning.prompts import read_prompts

        return read_prompts(absolute(file))

    about = "Your own prompts: one on each line, between lines of ---, or as JSON Lines."
    parser.add_argument("--prompts", type=prompts, metavar="FILE", help=about)


def _add_measuring_flags(
    parser: ArgumentParser, *more_settings: str, max_tokens: int = 200, least_repeats: int = 1
) -> None:
    _add_number(parser, "--repeats", least_repeats, 100, 3, "Timed passes over the prompts")
    _add_number(parser, "--max-tokens", 16, 100_000, max_tokens, "The length of each reply")
    _add_json_flag(parser)
    add_settings_flags(parser, only=(*_MEASURED_SETTINGS, *more_settings))


def _verb(verbs: "argparse._SubParsersAction[Any]", name: str, summary: str) -> ArgumentParser:
    parser: ArgumentParser = verbs.add_parser(name, help=summary, description=f"{summary}.")
    return parser


def _number(least: float, most: float) -> Callable[[str], float]:
    """A parser of one number, which must be whole if `least` is."""
    kind = "whole number" if isinstance(least, int) else "number"

    def parse(text: str) -> float:
        with suppress(ValueError):
            if least <= (value := type(least)(text)) <= most:
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not a {kind} from {least} to {most}")

    return parse


def _add_number(
    parser: ArgumentParser, flag: str, least: int, most: int, default: int, about: str
) -> None:
    about += f" (default: {default})."
    parser.add_argument(flag, type=_number(least, most), default=default, metavar="N", help=about)


def _add_list(
    parser: ArgumentParser, flag: str, least: int, most: int, default: str | None, about: str
) -> None:
    """Add a flag that takes "1,2,3" or "1 2 3", and gives a sorted list."""

    def parse(text: str) -> list[float]:
        return sorted(set(map(_number(least, most), text.replace(",", " ").split() or [text])))

    about += f" (default: {default or 'all'})."
    parser.add_argument(flag, type=parse, default=default, metavar="LIST", help=about)


class Command(NamedTuple):
    """A subcommand. Its handler takes the parsed flags, and may return an exit status."""

    summary: str
    add_flags: Callable[[ArgumentParser], None]
    handler: str = ""  # as "module:function" within this package, unless each verb has its own


COMMANDS = {
    "generate": Command("Generate one reply, with no daemon", _generate, "generate:run"),
    "serve": Command(
        "Run the daemon in the foreground (also: server start)",
        add_settings_flags,
        "daemon.serve:serve",
    ),
    "stop": Command(
        "Stop a daemon that was started by hand", _add_socket_flag, "daemon.serve:stop"
    ),
    "models": Command("List, download or remove models", _models, "models:list_models"),
    "use": Command("Change the running daemon's default model", _use, "models:use"),
    "chat": Command("Talk to the running daemon", _chat, "chat.conversation:run"),
    "connect": Command(
        "Print the set-up of a coding agent for the running daemon", _connect, "daemon.connect:run"
    ),
    "status": Command(
        "Show the daemon's state, and where each setting came from", _status, "daemon.status:status"
    ),
    "settings": Command(
        "Show or change the daemon's live settings", _settings, "daemon.status:settings"
    ),
    "tune": Command("Measure and store the best draft depth", _tune, "tune:run"),
    "bench": Command("Measure speed by depth, prefill, or the depth policies", _bench),
    "inspect": Command("Say whether a checkpoint has a usable drafter", _inspect, "models:inspect"),
    "train-head": Command(
        "Train a draft head for a model that has none", _train_head, "train_head:run"
    ),
    "service": Command(
        "Install and manage the launchd or systemd service", _service, "daemon.service:run"
    ),
    "doctor": Command(
        "Check the back end, kernels, paths, config and service", _doctor, "daemon.doctor:run"
    ),
}
