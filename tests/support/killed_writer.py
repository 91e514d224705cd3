"""Run as `killed_writer.py SOURCE FOLDER BUDGET`, with no MLX, so that it can fork.

For each number on its input, a child copies SOURCE's records to FOLDER round and round, and is
killed after that many seconds. It then prints whether the child left a file unfinished.
"""

import os
import signal
import sys
import time
from pathlib import Path

from mtplxd.engine.kv.disk.records import read_piece, read_record
from mtplxd.engine.kv.disk.store import Store


def main(source, folder, budget):
    records = list(map(read_record, source.glob("*.piece")))
    # Text by text, so that eviction never takes the start of both.
    records.sort(key=lambda record: ((source / record.name).stat().st_mtime, record.start))
    pieces = [(record, read_piece(source / record.name, record)) for record in records]
    for line in sys.stdin:
        began, begins = os.pipe()
        if not (child := os.fork()):
            try:
                store = Store(folder, records[0].key, budget)
                store.refresh()
                os.write(begins, b"!")
                while True:
                    for record, piece in pieces:
                        store.add(record, piece, time.time_ns())
            finally:
                os._exit(1)
        os.close(begins)
        os.read(began, 1)
        os.close(began)
        time.sleep(float(line))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        print(any(folder.glob(".*.piece")), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
