"""What workers say to each other beside TensorFlow, and the watchdog that ends a stuck run.

Each worker keeps one connection to the chief. Only the chief's state is ever saved, so the chief
decides when a run ends and tells the rest. A thread then ends their run, since the run's own
may be blocked inside an all-reduce: see `interruption`.
"""

import contextlib
import io
import json
import queue
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

from pipeline.errors import Diverged, Failure, InputError, Stopped
from pipeline.runtime import interruption
from trainer.distributed import signals
from trainer.distributed.cluster import Cluster

BEAT_SECONDS = 0.5
PATIENCE = 10  # Start-up and compilation may take this many time-outs, and at least two minutes.
_HEADER = struct.Struct("<IQ")


class Link:
    """Messages over a connection: a kind, a JSON value and any bytes. Never a pickle."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.lock = connection, threading.RLock()
        self.inbox: queue.SimpleQueue[tuple[Any, bytes] | Failure] = queue.SimpleQueue()
        self.silence, self.where = 0.0, "starting"

    def send(self, kind: str, value: object = None, data: bytes = b"") -> None:
        """A broken connection is left for the reader to report."""
        text = json.dumps([kind, value]).encode()
        with self.lock, contextlib.suppress(OSError):
            self.connection.sendall(_HEADER.pack(len(text), len(data)) + text)
            self.connection.sendall(data)

    def send_if_free(self, kind: str, value: object, wait: float = 0) -> None:
        if self.lock.acquire(timeout=wait):
            self.send(kind, value)
            self.lock.release()

    def receive(self) -> tuple[Any, bytes]:
        if isinstance(found := self.inbox.get(), Failure):
            raise found
        return found

    def messages(self) -> Iterator[tuple[str, Any, bytes]]:
        with contextlib.suppress(OSError, EOFError):
            while True:
                text, data = map(self._read, _HEADER.unpack(self._read(_HEADER.size)))
                kind, value = json.loads(text)
                yield kind, value, data

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            if not (part := self.connection.recv(min(size, 2**20))):
                raise EOFError
            parts.append(part)
            size, self.silence = size - len(part), 0.0
        return b"".join(parts)


def _failure_of(worker: int, exit_status: int, message: str) -> Failure:
    kinds = {kind.exit_status: kind for kind in (InputError, Diverged, Stopped)}
    return kinds.get(exit_status, Failure)(f"From worker {worker}: {message}")


class Team:
    """All workers of a run, seen from one. A lone worker is a chief without links."""

    def __init__(self, cluster: Cluster, links: dict[int, Link], timeout: float) -> None:
        self.cluster, self.timeout = cluster, timeout
        self.links = dict(sorted(links.items()))
        self.stop = threading.Event()  # A signal or a fault has reached some worker.
        self.cause: Failure | None = None  # That fault.
        self.note_hang: Callable[[], bool] = lambda: False  # Returns whether it is a repeat.
        self.on_skip: Callable[[str, str], None] = lambda split, name: None
        self.has_stepped = False
        self._signals = contextlib.ExitStack()
        self._phase, self._limit, self._age = "reading the data", float("inf"), 0.0
        self._over, self._ending = threading.Event(), threading.Lock()
        self._chief_knows, self._interrupt = threading.Event(), interruption.current()
        self._interrupt.wakers += [link.inbox.put for link in self.links.values()]
        self._interrupt.wakers.append(lambda _: self._chief_knows.set())
        self._first_cause: Failure | None = None
        self._readers = [
            threading.Thread(target=self._listen, args=(w,), daemon=True) for w in self.links
        ]

    def __enter__(self) -> Self:
        for thread in (*self._readers, threading.Thread(target=self._watch, daemon=True)):
            thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """After a good end the links stay open, and can serve another run."""
        cause = self._tell(error) if isinstance(error, Failure) else error
        self._over.set()
        for link in self.links.values():
            with contextlib.suppress(OSError):
                if error:
                    link.connection.shutdown(socket.SHUT_WR)
                elif not self.cluster.is_chief:
                    link.send("bye")
        for reader in () if error else self._readers:
            reader.join(5)  # TensorFlow would abort any worker that outlives the chief.
        self._signals.close()
        if cause and cause is not error:
            raise cause

    def defer_signals(self) -> None:
        """From now on a signal only sets `stop`, so that no second one cuts a save or upload."""
        self._signals.enter_context(signals.deferred(self.stop))

    @property
    def over(self) -> bool:
        return self._over.is_set()

    def at(self, phase: str, patience: float = 1) -> None:
        """Notes progress. The next must come within `patience` times the time-out."""
        self._interrupt.check()
        self._phase, self._age = phase, 0.0
        self._limit = self.timeout if patience == 1 else max(patience * self.timeout, 120)

    def gather(self, value: object) -> list[Any]:
        """The chief gets every worker's value. The others get their own, without waiting."""
        if self.cluster.is_chief:
            return [value, *(link.receive()[0] for link in self.links.values())]
        self.links[0].send("value", value)
        return [value]

    def broadcast(self, value: object, data: bytes = b"") -> tuple[Any, bytes]:
        """Every worker gets the chief's arguments."""
        if not self.cluster.is_chief:
            return self.links[0].receive()
        for link in self.links.values():
            link.send("value", value, data)
        return value, data

    def exchange(self, data: bytes) -> list[bytes]:
        """Every worker gets the bytes of all."""
        parts = [data]
        if self.cluster.is_chief:
            parts += [link.receive()[1] for link in self.links.values()]
        else:
            self.links[0].send("value", None, data)
        lengths, whole = self.broadcast(list(map(len, parts)), b"".join(parts))
        return list(map(io.BytesIO(whole).read, lengths))

    def largest(self, value: int) -> int:
        """Every worker gets the largest of their values."""
        return self.broadcast(max(self.gather(value)))[0]

    def finish(self, result: dict[str, Any] | None) -> dict[str, Any]:
        """The last broadcast, after which a worker that leaves is not missed."""
        if not self.cluster.is_chief:
            return self.links[0].receive()[0]
        self._over.set()
        for link in self.links.values():
            link.send("result", result)
        return result or {}

    def report_skip(self, split: str, name: str) -> None:
        if not self.cluster.is_chief:
            self.links[0].send("skip", [split, name])

    def check_in(self, step: int) -> None:
        """Notes that a step is done."""
        self.has_stepped = True
        self.at(f"after step {step}")

    def stop_for(self, failure: Failure) -> None:
        """Has the chief save and stop after its current step. Returns once the chief knows."""
        if self.cluster.is_chief:
            self.cause = self.cause or failure
            self.stop.set()
        elif not self._chief_knows.is_set():
            self.links[0].send("stop", [failure.exit_status, str(failure)])
            self._chief_knows.wait()

    def await_end(self) -> NoReturn:
        """Leaves the next move to the chief, whose word or whose silence ends this run."""
        while True:
            time.sleep(BEAT_SECONDS)
            self._interrupt.check()

    def end(self, failure: Failure) -> NoReturn:
        """Ends the run on this worker and on all others, from one of the team's threads."""
        if self._tell(failure) is failure:
            self._interrupt(failure)
        raise SystemExit

    def _tell(self, failure: Failure) -> Failure:
        """Returns the first cause, which is the true one, and the only one that is told."""
        with self._ending:
            if not self._first_cause:
                self._first_cause = failure
                self._over.set()
                for link in self.links.values():
                    link.send_if_free("end", [failure.exit_status, str(failure)], wait=0.2)
            return self._first_cause

    def _listen(self, worker: int) -> None:
        link = self.links[worker]
        for kind, value, data in link.messages():
            if kind == "beat":
                link.where = value["where"]
                if value["stop"]:
                    self.stop.set()
            elif kind == "skip":
                self.on_skip(*value)
            elif kind == "stop":
                self.stop_for(_failure_of(worker, *value))
                link.send("stopping")
            elif kind == "stopping":
                self._chief_knows.set()
            elif kind == "end" and not self.over:
                self.end(_failure_of(worker, *value))
            elif kind == "bye":
                return
            elif kind == "result":
                self._over.set()
                link.inbox.put((value, data))
                return
            elif kind != "end":
                link.inbox.put((value, data))
        if not self.over:
            self.end(
                Stopped(f"Lost worker {worker}. {self.positions()} Start all again to resume.")
            )

    def _watch(self) -> None:
        last = time.monotonic()
        while not self._over.wait(BEAT_SECONDS):
            # Time in which this process was itself suspended does not count.
            passed, last = min(time.monotonic() - last, 2.0), time.monotonic()
            self._age += passed
            beat = {"where": self._where(), "stop": self.stop.is_set()}
            # Loading libraries or data can keep a worker from answering for some seconds.
            longest = self.timeout if self._limit == self.timeout else max(self.timeout, 30)
            for worker, link in self.links.items():
                link.send_if_free("beat", beat)
                link.silence += passed
                if link.silence > longest:
                    self._time_out(f"Worker {worker} has been silent for {longest:g} s.")
            if self.cluster.is_chief and self._age > self._limit:
                self._time_out(f"No progress for {self._limit:g} s.")

    def _time_out(self, cause: str) -> NoReturn:
        """Without any gain this counts as a crash, so that a hopeless job comes to an end."""
        message, repeats = f"{cause} {self.positions()}", []
        # On a thread, because the disk may be what hangs.
        noting = threading.Thread(target=lambda: repeats.append(self.note_hang()), daemon=True)
        noting.start()
        noting.join(5)
        if any(repeats):
            message += " The run has got no further than when it last hung."
        kind = Stopped if self.has_stepped and not any(repeats) else Failure
        self.end(kind(f"{message} If it is only slow, raise --hang_timeout."))

    def positions(self) -> str:
        found = {worker: link.where for worker, link in self.links.items()}
        by_place: dict[str, list[str]] = {}
        for worker, where in sorted((found | {self.cluster.index: self._where()}).items()):
            by_place.setdefault(where, []).append(str(worker))
        return " ".join(f"Worker {', '.join(who)}: {where}." for where, who in by_place.items())

    def _where(self) -> str:
        """The phase, and the function of ours that the main thread is in."""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        for outer, _ in traceback.walk_stack(frame):
            module = outer.f_globals.get("__name__", "")
            if module.startswith(("trainer.", "pipeline.")):
                return f"{self._phase}, in {module}.{outer.f_code.co_qualname}"
        return self._phase
