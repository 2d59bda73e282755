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
from fn_parallel.data import arrays, cache, formats
from fn_parallel.data.formats import Item
from fn_parallel.data.records import Reader, Record
from fn_parallel.data.sources import ARRAYS, File
from fn_parallel.data.tokenizer import Tokenizer

BLOCK = 2**22  # bytes or ids that are looked at at a time
TASK = 2**17  # bytes that a worker is given at a time
WORKER_BYTES = 2**22  # less than this is done before a process has started
SETTLED = 2.0  # seconds after which a file cannot change without its times changing

# A line of the file "documents": the array that holds the ids, where they start in it, how many
# they are, and where the labels start. The array is a file's number, or OWN for the file "tokens".
DOCUMENT = struct.Struct("<4q")
OWN = RUNS_ON = -1  # running text has RUNS_ON for labels: it is learnt whole, over many rows

Progress = Callable[[str, float], None]  # what is being done, and the fraction that is done
Result = tuple[int, int, list[Record]]


@dataclass(frozen=True)
class Corpus:
    """The documents of some files. Those of an array of ids stay where they are."""

    folder: Path
    files: Sequence[File]
    documents: int
    skipped: int
    dropped: int  # turns whose reasoning the template leaves out by design


def tokenise(
    files: Sequence[File], reader: Reader, eos: int | None, workers: int, progress: Progress
) -> Corpus:
    stamps = _stamps(files)

    def unchanged(facts: cache.Facts) -> cache.Facts:
        for path, before, now in zip(_paths(files), stamps, _stamps(files), strict=True):
            if now != before:
                raise InputError(f"{path}: it changed while it was read. Try again.")
        return facts

    def contents(_: Path | None = None) -> cache.Facts:
        return unchanged({"digest": _digest(files, progress)})

    # The key is the contents, so that files may move. They are read again only if touched.
    settled = time.time() - max(stamp[-1] for stamp in stamps) / 1e9 > SETTLED
    digest = cache.entry("files", stamps, contents)[1] if settled else contents()
    suffixes = {file.suffix for file in files}
    key: list[Any] = [
        digest,
        [file[1:] for file in files],
        reader.vocab,
        eos if ".npy" in suffixes else None,
    ]
    key += [reader.tokenizer.identity if suffixes - {*ARRAYS} else None]
    key += ["pairs"] * reader.pairs
    if reader.pairs and suffixes & {*ARRAYS}:
        raise InputError("pairs are records with prompt, chosen and rejected, and no array of ids.")
    write = partial(_write, files, reader, eos, workers, progress)
    folder, facts = cache.entry("tokens", key, lambda draft: unchanged(write(draft)))
    documents = (folder / "documents").stat().st_size // DOCUMENT.size
    files = [file._replace(path=file.path.absolute()) for file in files]
    return Corpus(folder, files, documents, facts["skipped"], facts["dropped"])


def _paths(files: Sequence[File]) -> list[Path]:
    return [path for file in files for path in file.parts]


def _stamps(files: Sequence[File]) -> list[tuple[str, int, int, int]]:
    found = []
    for path in _paths(files):
        with blame(path):
            stat = path.stat()
        found.append((str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return found


def _size(files: Sequence[File]) -> int:
    return sum(path.stat().st_size for path in _paths(files))


def _digest(files: Sequence[File], progress: Progress) -> str:
    digest, done, total = hashlib.sha256(), 0, _size(files)
    for path in _paths(files):
        with blame(path), path.open("rb") as stream:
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
    text = sum(formats.contents_size(file) for file in files if file.suffix not in ARRAYS)
    start = end = skipped = dropped = 0
    done, total = 0, text + _size([file for file in files if file.suffix in ARRAYS]) + 1
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "documents").open("wb") as documents,
        closing(_read(files, reader, min(workers, text // WORKER_BYTES))) as results,
    ):
        for number, size, records in results:
            if files[number].suffix in ARRAYS:
                for size, lines in _scan(files[number], number, reader, eos):
                    documents.write(lines)
                    progress("tokenising", (done := done + size) / total)
                continue
            for ids, labels, last, turns in records:
                end, dropped = end + tokens.write(ids.tobytes()) // 4, dropped + turns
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
    return {"skipped": skipped, "dropped": dropped}


def _scan(file: File, number: int, reader: Reader, eos: int | None) -> Iterator[tuple[int, bytes]]:
    """Check an array block by block, giving each one's size; then give its documents."""
    for first in range(0, len(arrays.ids_of(file)), BLOCK):
        ids = arrays.ids_of(file)[first : first + BLOCK]  # a new map lets go of the old one's pages
        with blame(file.path):
            reader.checked(ids)
            reader.checked(np.array([eos or 0]), "data.eos")
        yield ids.nbytes, b""
    start, runs_on = 0, arrays.record_length(file) is None
    for ends in arrays.edges(file, eos, BLOCK):
        edges = np.unique(np.concatenate([[start], ends]))
        labels = RUNS_ON if runs_on else edges[:-1]
        columns = np.broadcast_arrays(number, edges[:-1], np.diff(edges), labels)
        yield 0, np.stack(columns, 1).astype("<i8").tobytes()
        start = edges[-1]


def _tasks(files: Sequence[File], tokenizer: Tokenizer) -> Iterator[tuple[int, int, list[Item]]]:
    """A file's number, a size and that many bytes of its items. An array of ids has none."""
    for number, file in enumerate(files):
        size, task = 0, []
        for item in formats.items(file, tokenizer) if file.suffix not in ARRAYS else ():
            task.append(item)
            if (size := size + item.size) >= TASK or len(task) >= 256:
                yield number, size, task
                size, task = 0, []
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
    queue: deque[tuple[int, int, Future[list[Record]]]] = deque()
    try:
        with ProcessPoolExecutor(workers, context, _start_worker) as pool:
            while True:
                while _has_room(queue, workers) and (following := next(tasks, None)):
                    n, size, task = following
                    work = pool.submit(
                        _work, (tokenizer, reader.vocab, reader.pairs), task, files[n].field
                    )
                    queue.append((n, size, work))
                if not queue:
                    return
                n, size, work = queue.popleft()
                yield n, size, work.result()
    except BrokenProcessPool:
        raise Failure("a process that was tokenising died, perhaps for lack of memory.") from None


def _has_room(queue: Sequence[tuple[int, int, Any]], workers: int) -> bool:
    """Very long records go one at a time, so that the memory does not grow with the workers."""
    return len(queue) < 4 * workers and sum(x[1] for x in queue) < max(BLOCK, 4 * workers * TASK)


def _start_worker() -> None:
    def follow_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    threading.Thread(target=follow_parent, daemon=True).start()


def _work(reader: tuple[Any, ...], task: list[Item], field: str | None) -> list[Record]:
    return _reader(*reader).read(task, field)


@lru_cache(maxsize=1)
def _reader(tokenizer: Path | None, vocab: int | None, pairs: bool) -> Reader:
    return Reader(Tokenizer(tokenizer), vocab, pairs)
