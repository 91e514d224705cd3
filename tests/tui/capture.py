"""Record a real run, take the manual's screenshot at its end, and update the snapshots.

    python tests/tui/capture.py [FLAGS OF mtplxd serve]

Run it on a quiet machine, since the picture shows speeds. Chromium draws the PNG, best with the
Fira Code font installed.
"""

import asyncio
import gzip
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from mtplx_tui.live import LiveDashboard
from mtplx_tui.recording import Recorder
from mtplxd.client import AsyncMTPLXClient
from mtplxd.tuning.prompts import CODE, PROSE

ROOT = Path(__file__).parents[2]
SAMPLING = {"temperature": 0.6, "seed": 1}
LAST = (
    "Write a Python module for a library catalogue: books, members, loans, fines and search.",
    "Explain at length how a river shapes its valley, from the source to the sea.",
    "Write a JavaScript class for a shopping cart, with discounts, taxes and tests.",
)
EDIT = "Repeat your whole answer, with the first name in the code changed."


async def converse(client, code, prose):
    """Prose, then code, then an edit, which the prefix cache and the context's drafts serve."""
    messages = []
    for question in (prose, code, EDIT):
        messages.append({"role": "user", "content": question})
        reply = await client.chat_completion(messages, max_tokens=300, **SAMPLING)
        answer = {"role": "assistant", "content": reply["choices"][0]["message"]["content"]}
        messages = [] if question is prose else [*messages, answer]


async def run(recorder):
    client = AsyncMTPLXClient()
    app = LiveDashboard(client, recorder)
    async with app.run_test(size=(160, 48)), asyncio.timeout(600):
        while app.view.stats.status != "ready":
            await asyncio.sleep(0.1)
        for code, prose in zip(CODE, PROSE, strict=True):
            await converse(client, code, prose)
        # The picture is taken in the middle of several replies.
        replies = []
        for question in LAST:
            messages = [{"role": "user", "content": question}]
            reply = client.chat_completion(messages, ignore_eos=True, **SAMPLING)
            replies.append(asyncio.create_task(reply))
            await asyncio.sleep(0.4)
        await asyncio.sleep(1)
        for reply in replies:
            reply.cancel()
        return app.export_screenshot()


def draw(svg, folder, png):
    width, height = re.search(r'viewBox="0 0 ([\d.]+) ([\d.]+)"', svg).groups()
    # The fonts' addresses go, so that nothing is fetched.
    page = folder / "picture.svg"
    page.write_text(re.sub(r"@font-face \{.*?\}", "", svg, flags=re.DOTALL), encoding="utf-8")
    flags = [
        *("--headless", "--disable-gpu", "--disable-background-networking", "--hide-scrollbars"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        "--default-background-color=00000000",
        f"--user-data-dir={folder / 'browser'}",
        f"--window-size={float(width):.0f},{float(height):.0f}",
        f"--screenshot={png}",
    ]
    subprocess.run(["chromium", *flags, page.as_uri()], check=True, capture_output=True)


def main():
    if not shutil.which("chromium"):
        sys.exit("Install Chromium, which draws the picture.")
    with tempfile.TemporaryDirectory(prefix="mtplx", dir="/tmp") as home:
        os.environ["MTPLX_HOME"] = home
        path = Path(home, "run.jsonl")
        with subprocess.Popen([sys.executable, "-m", "mtplxd", "serve", *sys.argv[1:]]) as daemon:
            try:
                with Recorder(path) as recorder:
                    svg = asyncio.run(run(recorder))
            finally:
                daemon.terminate()
        (ROOT / "tests/tui/run.jsonl.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
        draw(svg, Path(home), ROOT / "docs/dashboard.png")
    update = ["-m", "pytest", "-q", "tests/tui/test_snapshots.py", "--snapshot-update"]
    return subprocess.run([sys.executable, *update], cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main())
