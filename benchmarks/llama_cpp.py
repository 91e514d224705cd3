"""llama.cpp as a rival: a Llama checkpoint converted to Q8_0, and a server to time it on."""

import http.client
import json
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import numpy as np


def convert(folder: Path, target: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    head_size = config["hidden_size"] // heads
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

    names, q8 = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for stored_name, stored in mx.load(str(folder / "model.safetensors")).items():
        name = names.get_name(stored_name, try_suffixes=(".weight",))
        weight = np.array(stored.astype(mx.float32))
        if "q_proj" in stored_name or "k_proj" in stored_name:
            # llama.cpp rotates neighbouring channels, and the checkpoint a head's two halves.
            halves = weight.reshape(-1, 2, head_size // 2, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        if weight.ndim == 2:
            writer.add_tensor(name, gguf.quantize(weight, q8), raw_dtype=q8)
        else:
            writer.add_tensor(name, weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Server:
    def __init__(self, address: Path) -> None:
        self._address = address

    def complete(self, prompt: Sequence[int], tokens: int, temperature: float) -> dict[str, Any]:
        body = {"prompt": list(prompt), "n_predict": tokens, "temperature": temperature, "seed": 1}
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.connect(str(self._address))
            connection.request("POST", "/completion", json.dumps(body | {"cache_prompt": False}))
            reply = connection.getresponse()
            if reply.status != 200:
                raise ConnectionError(reply.read().decode())
            return json.load(reply)


@contextmanager
def serving(
    program: str, folder: Path, scratch: Path, threads: int, flags: Sequence[str]
) -> Iterator[Server]:
    model, address = scratch / "q8_0.gguf", scratch / "llama.sock"
    convert(folder, model)
    command = [
        program,
        "-m",
        model,
        "--host",
        address,
        "-t",
        str(threads),
        "-np",
        "1",
        "--cache-ram",
        "0",
    ]
    with subprocess.Popen(
        [*command, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            server, deadline = Server(address), time.monotonic() + 60
            while True:
                try:
                    server.complete([1], 8, 0)
                    break
                except OSError:
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise
                    time.sleep(0.2)
            yield server
        finally:
            process.terminate()
