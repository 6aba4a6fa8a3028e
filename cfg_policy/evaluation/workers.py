"""Shares waves of episodes between this process and others. A wave gives the same result in any of them."""

import atexit
import gc
import os
import signal
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cache
from typing import Any

import loky

Runner = Callable[[Any], Any]
IDLE_SECONDS = 120  # a worker outlives one evaluation, since starting it costs seconds

_open = ExitStack()  # this and `_runners` are a worker's own
_runners: dict[uuid.UUID, Runner] = {}


def share(
    waves: Sequence[Any],
    run: Runner,
    elsewhere: Callable[[], AbstractContextManager[Runner]],
    workers: int,
    own: int,
) -> Iterator[tuple[int, Any]]:
    """Each wave's place and outcome. A worker enters `elsewhere()` for a `run` of its own.

    The first `own` waves stay here. One that fails in a worker runs here again, and so raises as usual.
    """
    waiting, lock, job = deque(range(own, len(waves))), threading.Lock(), uuid.uuid4()
    given: dict[int, Future] = {}

    def assist(worker: loky.ProcessPoolExecutor) -> None:
        with suppress(Exception):
            worker.submit(_begin, job, elsewhere).result()  # a worker that is slow to start holds up no wave
            while True:
                with lock:
                    if not waiting:
                        return
                    future: Future = worker.submit(_work, job, waves[waiting[0]])
                    given[waiting.popleft()] = future
                future.result()

    def collect(places: list[int]) -> Iterator[tuple[int, Any]]:
        for place in places:
            if failed := (future := given.pop(place)).exception():
                _worker.cache_clear()
            yield place, run(waves[place]) if failed else future.result()

    for worker in (crew := [_worker(number) for number in range(workers)]):
        threading.Thread(target=assist, args=[worker], daemon=True).start()
    try:
        for place in range(own):
            yield place, run(waves[place])
        while True:
            with lock:
                if not waiting:
                    break
                place = waiting.popleft()
            yield place, run(waves[place])
            yield from collect([place for place, future in given.copy().items() if future.done()])
        yield from collect(list(given))
    except BaseException:  # nobody will want what the workers are playing
        with lock:
            waiting.clear()
        for worker in crew:
            worker.shutdown(wait=False, kill_workers=True)
        _worker.cache_clear()
        raise


@cache
def _worker(_: int) -> loky.ProcessPoolExecutor:
    # Unlike multiprocessing, loky neither forks a simulator's state nor runs the user's script again.
    return loky.ProcessPoolExecutor(
        1, timeout=IDLE_SECONDS, initializer=_serve, initargs=[os.getpid()], env={"OMP_NUM_THREADS": "1"}
    )


def _serve(parent: int) -> None:
    """A worker leaves Ctrl-C to its parent, ends with it, and closes its environments."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
    atexit.register(_open.close)


def _begin(job: uuid.UUID, elsewhere: Callable[[], AbstractContextManager[Runner]]) -> None:
    gc.unfreeze()
    _runners.clear()
    _open.close()
    _runners[job] = _open.enter_context(elsewhere())
    gc.freeze()  # or each collection, and the exit, would walk through all of PyTorch


def _work(job: uuid.UUID, wave: Any) -> Any:
    return _runners[job](wave)
