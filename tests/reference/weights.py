"""The weights and the text of every reference case, which both sides make from the same seeds."""

import json
import zlib

import numpy as np
from safetensors.numpy import save_file

TEXT = np.random.RandomState(0).randint(3, 256, 40).tolist()
ROWS, COLUMNS = slice(1, None, 2), slice(0, 320, 40)  # the logits that are kept


def seeded(name, shape):
    """No weight is zero or one, so that each of them matters."""
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    is_gain = len(shape) < 2 and not name.endswith("bias")
    return np.asarray(is_gain + 0.15 * noise, np.float32)


def write_checkpoint(folder, config, shapes):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: seeded(name, shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
