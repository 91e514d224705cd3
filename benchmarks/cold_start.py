"""Seconds from starting a process to its first byte of output. The model must be downloaded."""

import json
import statistics
import subprocess
import sys
import time

COMMANDS = {
    "import mtplxd": ["-c", "import mtplxd; print()"],
    "--help": ["-m", "mtplxd", "--help"],
    "generate --help": ["-m", "mtplxd", "generate", "--help"],
    "first token": ["-m", "mtplxd", "generate", "--max-tokens", "8", "Say hello."],
}


def first_byte(arguments: list[str]) -> float:
    started, command = time.perf_counter(), [sys.executable, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.stdout.read()
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed")
    return seconds


if __name__ == "__main__":
    report = {
        name: round(statistics.median(first_byte(arguments) for _ in range(5)), 2)
        for name, arguments in COMMANDS.items()
    }
    print(json.dumps(report, indent=2))
