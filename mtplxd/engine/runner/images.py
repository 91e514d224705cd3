"""The image encoder: images to rows, a piece at a time, and those rows into the target's passes."""

from collections import OrderedDict
from collections.abc import Collection, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import mlx.core as mx
import numpy as np

from mtplxd.engine.batch import ScheduledRequest
from mtplxd.engine.request import PromptImage, Request
from mtplxd.models.protocols import Footprint, ForwardBatch, ImageRows, Vision

Key = tuple[str, bytes]  # a client, and an image's own key


class ImageEncoder:
    """The owner of one model's encoded images. It encodes one at a time, to bound memory."""

    def __init__(self, vision: Vision, footprint: Footprint) -> None:
        self.key: Key | None = None  # of the image that is being encoded
        self._vision, self._footprint, self._is_loaded = vision, footprint, False
        self._encoded = OrderedDict[Key, mx.array]()  # the most recently used is last
        self._pieces: Generator[bool, float, None] | None = None
        self._reader = ThreadPoolExecutor(1, "mtplxd-pixels")

    def __contains__(self, key: Key) -> bool:
        return key in self._encoded

    def begin(self, key: Key, image: PromptImage) -> None:
        self.key, self._pieces, self._is_loaded = key, self._encode(key, image), True
        next(self._pieces)

    def advance(self, patience: float) -> bool:
        """Run one piece, waiting so long for the pixels. Returns whether another could follow."""
        assert self._pieces
        try:
            return self._pieces.send(patience)
        except StopIteration:
            self.cancel()
            return False
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        self.key = self._pieces = None

    def bytes_for(self, images: Collection[PromptImage]) -> int:
        """What must be set aside while these images have yet to be prefilled."""
        vision, runs = self._vision, [len(run) for image in images for run in image.runs]
        if not runs:
            return 0
        # A run that cannot be split may be more than the plan allows a chunk.
        whole = [(len(run), run.start) for i in images if not i.is_splittable for run in i.runs]
        passes = (self._footprint.bytes_at(*each) for each in whole)
        working = max([vision.working_bytes(max(runs)), *passes])
        return vision.nbytes + vision.rows_bytes(sum(runs)) + working

    def fit(self, needed: set[Key], left: int, budget: int) -> int:
        """Free what no sequence needs: images past `budget`, and weights that are more than `left`.

        Returns the bytes of all that is kept without being needed.
        """
        if self.key not in needed:
            self.cancel()
        weights = self._vision.nbytes if self._is_loaded and not needed else 0
        if weights > max(left, 0):
            self._vision.unload()
            weights, self._is_loaded = 0, False
        spare = [key for key in self._encoded if key not in needed]
        nbytes = sum(self._encoded[key].nbytes for key in spare)
        for key in spare:
            if nbytes > min(budget, left - weights):
                nbytes -= self._encoded.pop(key).nbytes
        return weights + nbytes

    def splice(
        self,
        scheduled: Sequence[ScheduledRequest],
        requests: dict[int, Request],
        batch: ForwardBatch,
    ) -> ForwardBatch:
        """A batch with its images' rows, and the positions that follow from its images."""
        parts, positions = list[ImageRows](), list[int]()
        for span, (each, (_, count, _)) in enumerate(zip(scheduled, batch.spans, strict=True)):
            rows = range(each.position, each.position + count)
            if request := requests.get(each.sequence):
                for image in request.images:
                    if image.start < rows.stop and rows.start < image.stop:
                        parts += self._parts(request.client, image, rows, span, len(positions))
            positions += _positions(request.images, rows) if request else rows
        batch = batch._replace(positions=positions)
        return self._vision.splice(batch, parts) if parts else batch

    def _parts(
        self, client: str, image: PromptImage, rows: range, span: int, first: int
    ) -> Iterator[ImageRows]:
        """An image's part in these rows of its prompt, which are the pass's from `first` on."""
        self._encoded.move_to_end(key := (client, image.key))
        done = 0
        for run in image.runs:
            start, stop = max(run.start, rows.start), min(run.stop, rows.stop)
            if start < stop:
                own = slice(done + start - run.start, done + stop - run.start)
                places = np.stack(divmod(np.r_[own], image.columns or 1), axis=1)
                yield ImageRows(span, first + start - rows.start, self._encoded[key][own], places)
            done += len(run)

    def _encode(self, key: Key, image: PromptImage) -> Generator[bool, float, None]:
        pixels = self._reader.submit(image.pixels)
        try:
            while not wait([pixels], (yield False)).done:
                pass
        finally:
            pixels.cancel()
        for rows in self._vision.encode(pixels.result()):
            if rows is None:
                yield True
            else:
                self._encoded[key] = rows


def _positions(images: Sequence[PromptImage], rows: range) -> list[int]:
    """A grid's rows share their first one's position, and the text goes on past its longer side."""
    indices, before = np.array(rows), 0
    positions = indices.copy()
    for image in (each for each in images if each.columns and each.start < rows.stop):
        count = image.stop - image.start
        saved = count - max(image.columns, count // image.columns)
        if image.stop <= rows.start:
            before += saved
        else:
            positions -= np.where(indices < image.stop, np.maximum(indices - image.start, 0), saved)
    return [int(position) - before for position in positions]
