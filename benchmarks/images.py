"""How soon does a screenshot get its first token, and what does that cost another client?

    python benchmarks/images.py [--torch PYTHON] [--rounds 1] [--detail high] [--model M]

PYTHON has PyTorch, transformers and Pillow, and runs this file again as the baseline, in turns with
the daemon. It prints a line of JSON for each round, and exits with 1 on a missed target.
"""

import argparse
import io
import itertools
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from PIL import Image, ImageDraw, ImageFont

QUESTION, SECOND_QUESTION = "What does the screen show?", "Which file is open?"
LEAST_SPEED_UP, LONGEST_PAUSE = 20, 0.5
LONG_SIDES = {"high": 2048, "auto": 1024}  # that give transformers the tiles of a CPU's daemon


def screenshot(number):
    image = Image.new("RGB", (1920, 1080), "#1e1e2e")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(24)
    draw.rectangle((0, 0, 1920, 48), "#44475a")
    draw.text((20, 10), f"server_{number}.py", "white", font)
    for line in range(30):
        draw.text((20, 64 + 33 * line), f"{line + 1}  total += price[{line}]", "#a6e3a1", font)
    return image


def with_torch(model, detail, threads, number):
    """Preprocessing and one token, in float32."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    torch.set_num_threads(threads)
    tokenizer = AutoTokenizer.from_pretrained(model)
    size = {"longest_edge": LONG_SIDES[detail]}
    pixels = Idefics3ImageProcessorPil.from_pretrained(model, size=size)
    processor = Idefics3Processor(pixels, tokenizer, image_seq_len=64)
    network = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    network.generate(**tokenizer("Hello", return_tensors="pt"), max_new_tokens=1)
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    image, started, spent = screenshot(number), time.perf_counter(), time.process_time()
    inputs = processor(text=text, images=[image], return_tensors="pt")
    network.generate(**inputs, max_new_tokens=1)
    report = {"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - spent}
    print(json.dumps(report | {"prompt_tokens": inputs["input_ids"].shape[1]}))


def first_token(client, number, question, detail):
    from mtplxd import image_part

    screenshot(number).save(file := io.BytesIO(), "PNG")
    content = [image_part(file.getvalue(), detail), {"type": "text", "text": question}]
    started = time.perf_counter()
    reply = client.chat_completion([{"role": "user", "content": content}], max_tokens=1)
    return time.perf_counter() - started, reply["usage"]["prompt_tokens"]


def stream_times(client, begun, done):
    """When each piece of another client's reply arrives."""
    times, messages = [], [{"role": "user", "content": "Tell a long story."}]
    for chunk in client.stream_chat_completion(messages, ignore_eos=True, logprobs=True, seed=1):
        if chunk["choices"][0].get("logprobs"):
            times.append(time.perf_counter())
            begun.set()
        if done.is_set():
            return times
    sys.exit("The other reply ended before the image's first token.")


def measure(daemon, number, args):
    from mtplxd.cpu.library import threads

    client, before = daemon.client, sum(daemon.process.cpu_times()[:2])
    first, tokens = first_token(client, number, QUESTION, args.detail)
    spent = sum(daemon.process.cpu_times()[:2]) - before
    second, _ = first_token(client, number, SECOND_QUESTION, args.detail)
    begun, done = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(stream_times, client, begun, done)
        begun.wait(60)
        shared, _ = first_token(client, -number, QUESTION, args.detail)
        done.set()
    pause = max(after - before for before, after in itertools.pairwise(streaming.result()))
    report = {"prompt_tokens": tokens, "first_seconds": first, "second_seconds": second}
    report |= {"first_cpu_seconds": spent}
    report |= {"first_seconds_beside_a_stream": shared, "longest_pause_seconds": pause}
    passed = first >= LEAST_SPEED_UP * second and pause < LONGEST_PAUSE
    if args.torch:
        baseline = [*sys.argv[1:], "--as-torch", str(threads()), str(number)]
        theirs = json.loads(subprocess.check_output([args.torch, __file__, *baseline]))
        report |= {f"torch_{name}": value for name, value in theirs.items()}
        passed &= first <= theirs["seconds"] and tokens == theirs["prompt_tokens"]
    return {name: round(value, 3) for name, value in report.items()} | {"passed": passed}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--torch", metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--detail", default="high", choices=LONG_SIDES)
    parser.add_argument("--as-torch", type=int, nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_torch:
        return with_torch(args.model, args.detail, *args.as_torch)
    import servers

    passed = True
    with servers.mtplxd("--model", args.model) as daemon:
        for number in range(1, args.rounds + 1):
            print(json.dumps(report := measure(daemon, number, args)), flush=True)
            passed &= report["passed"]
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
