"""What every command shares: flags, errors, exit statuses and a quick start."""

import json
import os
import subprocess
import sys

import pytest

from mtplxd import __version__
from mtplxd.cli import COMMANDS, main
from mtplxd.cli.flags import add_settings_flags, settings_from
from mtplxd.cli.parser import Parser


def parse(*words):
    parser = Parser()
    parser.add_argument("prompt")
    add_settings_flags(parser)
    args = parser.parse_args(words)
    return args.prompt, settings_from(args)


@pytest.mark.parametrize(
    "words", [["--depth", "2"], ["--draft-block-size=2"], ["--draft_block_size", "2"]]
)
def test_the_spellings_of_a_flag(words):
    assert parse(*words, "hi")[1].draft_block_size == 2


@pytest.mark.parametrize(
    ("words", "thinking"),
    [
        (["hi"], None),
        (["--thinking", "hi"], True),
        (["hi", "--thinking"], True),
        (["--thinking", "0", "hi"], False),
        (["--thinking=OFF", "hi"], False),
        (["--no_thinking", "hi"], False),
    ],
)
def test_a_switch_works_alone_or_with_a_value(words, thinking):
    prompt, settings = parse(*words)
    assert (prompt, settings.thinking) == ("hi", thinking)


def test_only_a_flags_name_is_respelt():
    prompt, settings = parse("--model=a_b", "--", "--my_prompt")
    assert (prompt, settings.model) == ("--my_prompt", "a_b")
    assert parse("--dry_run is what?")[0] == "--dry_run is what?"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["doktor"], "Did you mean doctor?"),
        (["server", "stop"], "mtplxd service"),
        (["service"], "VERB"),
        (["service", "install", "--api-kee", "hunter2"], "Did you mean --api-key?"),
        (["doctor", "two", "words"], "quotes"),
    ],
)
def test_wrong_usage_is_one_line_and_status_2(capsys, words, cause):
    with pytest.raises(SystemExit) as raised:
        main(words)
    out, err = capsys.readouterr()
    assert (raised.value.code, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert "hunter2" not in err


def test_a_wrong_setting_is_one_harmless_line_and_status_2(capsys):
    assert main(["server", "start", "--depth", "\x1b[2J"]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith("mtplxd: --draft-block-size must be auto, or")
    assert "\x1b" not in err


def test_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"mtplxd {__version__}\n"


HELP_THEN_MODULES = """
import contextlib, json, sys
from mtplxd.cli import main
for words in json.loads(sys.argv[1]):
    with contextlib.suppress(SystemExit):
        main(words)
print(json.dumps(list(sys.modules)), file=sys.stderr)
"""


@pytest.mark.parametrize(
    ("commands", "too_slow"),
    [
        ([[], ["chat"], ["connect"], ["status"]], {"pydantic", "structlog", "mlx", "difflib"}),
        ([[name] for name in COMMANDS], {"mlx", "transformers", "aiohttp", "httpx2", "numpy"}),
    ],
)
def test_help_imports_nothing_slow(commands, too_slow):
    runs = json.dumps([[*words, "--help"] for words in commands])
    command = [sys.executable, "-c", HELP_THEN_MODULES, runs]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.count("usage: mtplxd") == len(commands)
    assert not too_slow & set(json.loads(result.stderr))


@pytest.mark.parametrize("words", [["generate", "hi"], ["serve"], ["doctor"]])
def test_no_back_end_is_one_line_of_advice(home, words):
    # This is how MLX fails on Linux when none of its back-end packages is installed.
    (home / "mlx").mkdir()
    (home / "mlx/__init__.py").write_text(
        "raise ImportError('libmlx.so: cannot open shared object file')"
    )
    variables = {**os.environ, "PYTHONPATH": str(home)}
    command = [sys.executable, "-m", "mtplxd", *words]
    result = subprocess.run(command, capture_output=True, text=True, env=variables, timeout=60)
    assert result.returncode == 1
    assert (result.stdout + result.stderr).count("mtplxd[cpu]") == 1
    assert "Traceback" not in result.stderr


def test_a_reader_that_has_left_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "mtplxd", "service", "install", "--dry-run", "--json"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_text_that_the_locale_lacks_is_escaped(home):
    variables = {**os.environ, "MTPLX_HOME": f"{home}/日本", "PYTHONIOENCODING": "ascii"}
    command = [sys.executable, "-m", "mtplxd", "doctor"]
    result = subprocess.run(command, capture_output=True, env=variables)
    assert rb"\u65e5\u672c" in result.stdout
