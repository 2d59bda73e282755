"""Files tokenised once, into the cache."""

import hashlib
import multiprocessing
import os
import signal
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from fn_parallel.core.errors import Failure, InputError
from fn_parallel.core.settings import blame
from fn_parallel.data import cache, sources
from fn_parallel.data.records import Reader, Record
from fn_parallel.data.sources import File, Item
from fn_parallel.data.tokenizer import Tokenizer

BLOCK = 2**22  # bytes or ids that are looked at at a time
TASK = 2**17  # bytes that a worker is given at a time
WORKER_BYTES = 2**22  # less than this is done before a process has started
SETTLED = 2.0  # seconds after which a file cannot change without its times changing

# A line of the file "documents": the array that holds the ids, where they start in it, how many
# they are, and where the labels start. The array is a .npy's number, or OWN for the file "tokens".
DOCUMENT = struct.Struct("<4q")
OWN = RUNS_ON = -1  # text and .npy have RUNS_ON for labels: they are learnt whole, over many rows

Progress = Callable[[str, float], None]  # what is being done, and the fraction that is done
Result = tuple[int, float, list[Record]]


@dataclass(frozen=True)
class Corpus:
    """The documents of some files. Those of a .npy stay where they are."""

    folder: Path
    paths: Sequence[Path]
    documents: int
    skipped: int


def tokenise(
    files: Sequence[File], reader: Reader, eos: int | None, workers: int, progress: Progress
) -> Corpus:
    stamps = _stamps(files)

    def unchanged(facts: cache.Facts) -> cache.Facts:
        for file, before, now in zip(files, stamps, _stamps(files), strict=True):
            if now != before:
                raise InputError(f"{file.path}: it changed while it was read. Try again.")
        return facts

    def contents(_: Path | None = None) -> cache.Facts:
        return unchanged({"digest": _digest(files, progress)})

    # The key is the contents, so that files may move. They are read again only if touched.
    settled = time.time() - max(stamp[-1] for stamp in stamps) / 1e9 > SETTLED
    digest = cache.entry("files", stamps, contents)[1] if settled else contents()
    arrays = {file.suffix == ".npy" for file in files}
    key = [digest, [(file.suffix, file.field) for file in files], reader.vocab]
    key += [eos if True in arrays else None, reader.tokenizer.identity if False in arrays else None]
    write = partial(_write, files, reader, eos, workers, progress)
    folder, facts = cache.entry("tokens", key, lambda draft: unchanged(write(draft)))
    documents = (folder / "documents").stat().st_size // DOCUMENT.size
    return Corpus(folder, [Path(stamp[0]) for stamp in stamps], documents, facts["skipped"])


def _stamps(files: Sequence[File]) -> list[tuple[str, int, int, int]]:
    found = []
    for file in files:
        with blame(file.path):
            stat = file.path.stat()
        found.append((str(file.path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return found


def _size(files: Sequence[File]) -> int:
    return sum(file.path.stat().st_size for file in files)


def _digest(files: Sequence[File], progress: Progress) -> str:
    digest, done, total = hashlib.sha256(), 0, _size(files)
    for file in files:
        with blame(file.path), file.path.open("rb") as stream:
            while block := stream.read(BLOCK):
                digest.update(block)
                progress("reading", (done := done + len(block)) / max(done, total))
            digest.update(stream.tell().to_bytes(8))
    return digest.hexdigest()


def _write(
    files: Sequence[File],
    reader: Reader,
    eos: int | None,
    workers: int,
    progress: Progress,
    folder: Path,
) -> cache.Facts:
    text = _size([file for file in files if file.suffix != ".npy"])
    start = end = skipped = 0
    done, total = 0.0, _size(files) + 1
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "documents").open("wb") as documents,
        closing(_read(files, reader, min(workers, text // WORKER_BYTES))) as results,
    ):
        for number, size, records in results:
            if files[number].suffix == ".npy":
                for size, lines in _scan(files[number].path, number, reader, eos):
                    documents.write(lines)
                    progress("tokenising", (done := done + size) / total)
                continue
            for ids, labels, last in records:
                end += tokens.write(ids.tobytes()) // 4
                if last and end == start:
                    skipped += 1
                elif last:
                    apart = labels is not None and labels.tobytes() != ids.tobytes()
                    where = RUNS_ON if labels is None else end if apart else start
                    documents.write(DOCUMENT.pack(OWN, start, end - start, where))
                    if labels is not None and apart:
                        end += tokens.write(labels.tobytes()) // 4
                    start = end
            progress("tokenising", (done := done + size) / total)
    return {"skipped": skipped}


def _scan(path: Path, number: int, reader: Reader, eos: int | None) -> Iterator[tuple[int, bytes]]:
    """Check a .npy block by block, giving each one's size and the documents that end in it."""
    length, start = len(sources.array(path)), 0
    for first in range(0, length, BLOCK):
        ids = sources.array(path)[first : first + BLOCK]  # a new map lets go of the old one's pages
        with blame(path):
            reader.checked(ids)
            reader.checked(np.array([eos or 0]), "data.eos")
        ends = np.zeros(len(ids), bool) if eos is None else ids == eos
        ends[-1] |= first + len(ids) == length
        edges = np.concatenate([[start], first + 1 + np.flatnonzero(ends)])
        columns = np.broadcast_arrays(number, edges[:-1], np.diff(edges), RUNS_ON)
        yield ids.nbytes, np.stack(columns, 1).astype("<i8").tobytes()
        start = edges[-1]


def _tasks(files: Sequence[File], tokenizer: Tokenizer) -> Iterator[tuple[int, float, list[Item]]]:
    """A file's number, a size and that many bytes of its items. A .npy has none."""
    for number, file in enumerate(files):
        size, task = 0.0, []
        for item in sources.items(file, tokenizer) if file.suffix != ".npy" else ():
            task.append(item)
            if (size := size + item.size) >= TASK or len(task) >= 256:
                yield number, size, task
                size, task = 0.0, []
        yield number, size, task


def _read(files: Sequence[File], reader: Reader, workers: int) -> Generator[Result, None, None]:
    """The tasks in order, with records for items."""
    tasks = _tasks(files, reader.tokenizer)
    if workers <= 1:
        yield from ((n, size, reader.read(task, files[n].field)) for n, size, task in tasks)
        return
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # import torch once for all workers
    tokenizer = reader.tokenizer.name and reader.tokenizer.folder
    queue: deque[tuple[int, float, Future[list[Record]]]] = deque()
    try:
        with ProcessPoolExecutor(workers, context, _start_worker) as pool:
            while True:
                while len(queue) < 4 * workers and (following := next(tasks, None)):
                    n, size, task = following
                    work = pool.submit(_work, tokenizer, reader.vocab, task, files[n].field)
                    queue.append((n, size, work))
                if not queue:
                    return
                n, size, work = queue.popleft()
                yield n, size, work.result()
    except BrokenProcessPool:
        raise Failure("a process that was tokenising died, perhaps for lack of memory.") from None


def _start_worker() -> None:
    def follow_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    threading.Thread(target=follow_parent, daemon=True).start()


def _work(tokenizer: Any, vocab: int | None, task: list[Item], field: str | None) -> list[Record]:
    return _reader(tokenizer, vocab).read(task, field)


@lru_cache(maxsize=1)
def _reader(tokenizer: Path | None, vocab: int | None) -> Reader:
    return Reader(Tokenizer(tokenizer), vocab)
