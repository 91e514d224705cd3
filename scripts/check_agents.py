"""Has the real Codex and OpenCode programs each edit a file, through a scripted model.

    npm install --prefix /tmp/agents @openai/codex opencode-ai
    uv run python -m scripts.check_agents --codex /tmp/agents/node_modules/.bin/codex \\
        --opencode /tmp/agents/node_modules/.bin/opencode

Each is set up by `mtplxd connect`, and runs in a scratch repository with an empty environment and
a home of its own. Its only provider is a daemon on loopback, and its telemetry and updates are off.
"""

import argparse
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

from mtplxd.host.logs import configure_logging
from tests.support.chat import FAMILIES
from tests.support.daemon import running_daemon

FAMILY = FAMILIES["qwen"]
BEFORE, AFTER = 'print("helo")\n', 'print("hello")\n'
TASK, DONE = "Fix the typo in greet.py.", "The typo is fixed."
PATCH = f"*** Begin Patch\n*** Update File: greet.py\n@@\n-{BEFORE}+{AFTER}*** End Patch\n"
QUIET_CODEX = """
[analytics]
enabled = false
[feedback]
enabled = false
[otel]
exporter = "none"
metrics_exporter = "none"
[features]
plugins = false
apps = false
"""


def codex(program, set_up, home, work):
    (home / "config.toml").write_text(f"check_for_update_on_startup = false\n{set_up}{QUIET_CODEX}")
    calls = [
        ("exec_command", {"cmd": "cat greet.py"}),
        ("exec_command", {"cmd": f"apply_patch <<'END'\n{PATCH}END"}),
    ]
    command = [program, "exec", "--sandbox", "workspace-write", TASK]
    return command, {"CODEX_HOME": str(home)}, calls


def opencode(program, set_up, home, work):
    (work / "opencode.json").write_text(set_up)
    file = {"filePath": str(work / "greet.py")}
    calls = [("read", file), ("edit", file | {"oldString": "helo", "newString": "hello"})]
    switches = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")
    variables = {f"OPENCODE_DISABLE_{name}": "1" for name in switches}
    return [program, "run", "--pure", TASK], variables | {"npm_config_offline": "true"}, calls


def script(calls):
    """Thinks, makes the next call, and answers once each has its result."""

    def reply(prompt):
        if "<|im_start|>tools" not in prompt:
            return "A title"
        step = prompt.count("<|im_start|>tool\n")
        opener = "" if prompt.endswith(FAMILY.think[0]) else FAMILY.think[0]
        said = FAMILY.calls(calls[step]) if step < len(calls) else DONE
        return f"{opener}This is step {step}.{FAMILY.think[1]}{said}"

    return reply


def check(agent, program, folder):
    """What went wrong, if anything did."""
    home, work, key = folder / "home", folder / "work", secrets.token_hex(8)
    for made in (home, work):
        made.mkdir()
    os.environ["MTPLX_HOME"] = str(folder)
    subprocess.run(["git", "init", "--quiet", str(work)], check=True)
    (work / "greet.py").write_text(BEFORE)
    # A token of the scripted model is one byte.
    model = FAMILY.model(context_length=262_144)
    with running_daemon(model.load, port=0, api_key=key) as daemon:
        connect = [sys.executable, "-m", "mtplxd", "connect", agent.__name__, "--url", daemon.url]
        keyed = {"MTPLX_API_KEY": key}
        set_up = subprocess.check_output(connect, text=True, env=os.environ | keyed)
        command, variables, calls = agent(program, set_up, home, work)
        model.reply = script(calls)
        environment = {"PATH": os.environ["PATH"], "HOME": str(home), **keyed, **variables}
        options = {"env": environment, "cwd": work, "stdin": subprocess.DEVNULL, "timeout": 80}
        version = subprocess.check_output([program, "--version"], text=True, **options).strip()
        run = subprocess.run(command, capture_output=True, text=True, **options)
        last = max(daemon.client.stats().recent_requests, key=lambda r: r.usage.prompt_tokens).usage
    cached = last.prompt_tokens_details.cached_tokens
    print(
        f"{agent.__name__} {version}: {cached} of its last {last.prompt_tokens} tokens were cached"
    )
    checks = {
        "it failed": run.returncode == 0,
        "the file is not edited": (work / "greet.py").read_text() == AFTER,
        "it did not show the answer": DONE in run.stdout,
        "the file's text did not reach the model": 'print("helo")' in model.prompts[-1],
        "the thinking did not come back": "This is step 0." in model.prompts[-1],
        "the prefix cache was missed": cached > 0.9 * last.prompt_tokens,
    }
    faults = [fault for fault, passed in checks.items() if not passed]
    return faults and [*faults, run.stdout, run.stderr]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for agent in (codex, opencode):
        parser.add_argument(f"--{agent.__name__}", metavar="PROGRAM", type=Path)
    programs = {agent: getattr(parser.parse_args(), agent.__name__) for agent in (codex, opencode)}
    if not any(programs.values()):
        parser.error("give --codex, --opencode or both")
    configure_logging(daemon=False)
    failed = False
    for agent, program in programs.items():
        if program:
            with tempfile.TemporaryDirectory() as folder:
                faults = check(agent, str(program.absolute()), Path(folder).resolve())
            print("\n".join(["FAILED", *faults]) if faults else "ok")
            failed = failed or bool(faults)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
