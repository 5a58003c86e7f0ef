"""Who the workers are, from TF_CONFIG or from Slurm, and how they first meet."""

import contextlib
import ipaddress
import json
import logging
import os
import selectors
import socket
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from pipeline.errors import Failure, InputError
from trainer.distributed import slurm

log = logging.getLogger(__name__)

_GREETING = b"resnet-trainer 1"
_GREETING_SECONDS = 3.0
_ALL_HERE = b"!"


@dataclass(frozen=True)
class Cluster:
    """`host:port` of every worker, and which one this is. The first is the chief."""

    addresses: tuple[str, ...] = ("localhost:0",)
    index: int = 0

    @property
    def size(self) -> int:
        return len(self.addresses)

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    def endpoint(self, worker: int) -> tuple[str, int]:
        host, _, port = self.addresses[worker].rpartition(":")
        return host.strip("[]"), int(port)


SERVED: set[Cluster] = set()  # Those whose ports TensorFlow has taken over, which is for good.


def discover(strategy: str = "auto") -> Cluster:
    """TF_CONFIG wins over Slurm. Call it before TensorFlow starts."""
    slurm.keep_to_own_gpus()
    found, told_by = _from_tf_config(), "TF_CONFIG"
    if not os.environ.get("TF_CONFIG") and (tasks := slurm.tasks())[0]:
        found, told_by = Cluster(tuple(tasks[0]), tasks[1]), "srun"
    if strategy == "multi_worker" and not found:
        raise InputError(
            "--strategy=multi_worker found no cluster. Set TF_CONFIG, or start the workers with "
            "srun. For this machine alone, pass --strategy=mirrored."
        )
    if strategy == "one_device" and found and found.size > 1:
        raise InputError(f"{told_by} names several workers, so leave out --strategy=one_device.")
    return found or Cluster()


def _from_tf_config() -> Cluster | None:
    """In an Indexed Job, TF_CONFIG needs no `task`: JOB_COMPLETION_INDEX stands in for it."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        jobs, task = config.get("cluster", {}), config.get("task", {})
        chiefs, workers = jobs.get("chief", []), jobs.get("worker", [])
        if others := (set(jobs) | {task.get("type", "worker")}) - {"chief", "worker"}:
            raise ValueError(f"only chief and worker tasks are used, not {', '.join(others)}")
        if len(chiefs + workers) <= 1:
            return Cluster() if chiefs + workers else None
        index = int(task["index"] if task else os.environ["JOB_COMPLETION_INDEX"])
        cluster = Cluster((*chiefs, *workers), index + len(chiefs) * (task.get("type") != "chief"))
        if len({cluster.endpoint(worker) for worker in range(cluster.size)}) < cluster.size:
            raise ValueError("two workers have the same address")
        if index < 0 or cluster.index >= cluster.size:
            raise ValueError(f"there is no task {index}")
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(
            f"TF_CONFIG cannot be used ({error}). It should read: "
            '{"cluster": {"worker": ["host:port", ...]}, "task": {"type": "worker", "index": 0}}'
        ) from None
    return cluster


@contextlib.contextmanager
def listening(cluster: Cluster) -> Iterator[socket.socket]:
    """The chief's port, before TensorFlow takes it over. Connections made by then stay open."""
    host, port = cluster.endpoint(0)
    address, family, both = "", socket.AF_INET, False
    if host == "localhost" or _is_loopback(host):
        address, family = host, socket.AF_INET6 if ":" in host else socket.AF_INET
    elif socket.has_dualstack_ipv6():
        family, both = socket.AF_INET6, True
    try:
        server = socket.create_server(
            (address, port), family=family, backlog=1024, dualstack_ipv6=both
        )
    except OSError as error:
        raise Failure(f"Cannot listen on port {port}: {error.strerror}.") from None
    with server:
        yield server


def callers(server: socket.socket, cluster: Cluster) -> Generator[dict[int, socket.socket]]:
    """Yields the workers that have just called, by their indices, at least twice a second.

    It waits on all connections at once, so that a silent one, such as a probe's, delays nobody.
    """
    known = {_greeting(cluster, worker): worker for worker in range(1, cluster.size)}
    deadlines: dict[socket.socket, float] = {}
    server.setblocking(False)
    with selectors.DefaultSelector() as selector:
        selector.register(server, selectors.EVENT_READ)
        try:
            while True:
                ready, found = {key.fileobj for key, _ in selector.select(0.5)}, {}
                for link, deadline in list(deadlines.items()):
                    if link in ready or time.monotonic() > deadline:
                        selector.unregister(link)
                        del deadlines[link]
                        if link in ready and (worker := known.get(_answer(link, cluster))):
                            found[worker] = link
                        else:
                            link.close()
                with contextlib.suppress(OSError):  # Nobody calls, or the caller has gone.
                    link, _ = server.accept()
                    selector.register(link, selectors.EVENT_READ)
                    deadlines[link] = time.monotonic() + _GREETING_SECONDS
                yield found
        finally:
            for link in deadlines:
                link.close()


def _answer(link: socket.socket, cluster: Cluster) -> bytes:
    """The greeting of a caller that has spoken. It is empty if the caller has left."""
    with contextlib.suppress(OSError):
        return _greet(link, _greeting(cluster, 0))
    return b""


def meet(cluster: Cluster, seconds: float) -> dict[int, socket.socket]:
    """Connects the chief with every other worker, and waits until DNS knows them all."""
    if cluster in SERVED:
        raise Failure("A run has failed on these workers. Start them all again, in new processes.")
    deadline = time.monotonic() + seconds
    links: dict[int, socket.socket] = {}

    def check(waiting_for: str) -> None:
        if time.monotonic() > deadline:
            raise Failure(f"Worker {cluster.index} waited {seconds:g} s in vain for {waiting_for}.")

    log.info("Worker %d of %d is waiting for the others.", cluster.index, cluster.size)
    if cluster.is_chief:
        with listening(cluster) as server, contextlib.closing(callers(server, cluster)) as calls:
            while absent := [w for w in range(1, cluster.size) if w not in links]:
                check(", ".join(f"worker {w} ({cluster.addresses[w]})" for w in absent[:8]))
                links.update(next(calls))
                links = {worker: link for worker, link in links.items() if not _has_closed(link)}
        for link in links.values():
            release(link)
    while not cluster.is_chief and not links:
        check(f"the chief ({cluster.addresses[0]}), or for a worker that it awaits")
        links = _call_chief(cluster, deadline)
    for worker in range(cluster.size):
        while not _resolves(cluster.endpoint(worker)):
            check(f"DNS to know {cluster.addresses[worker]}")
            time.sleep(0.5)
    return links


def release(link: socket.socket) -> None:
    """Ends a worker's wait for the others. If it has gone meanwhile, its team will notice."""
    with contextlib.suppress(OSError):
        link.sendall(_ALL_HERE)


def _call_chief(cluster: Cluster, deadline: float) -> dict[int, socket.socket]:
    """Waits until the chief has all. Empty if it leaves, or if nothing or TensorFlow answers."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        link = stack.enter_context(socket.create_connection(cluster.endpoint(0), _GREETING_SECONDS))
        if _greet(link, _greeting(cluster, cluster.index)) == _greeting(cluster, 0):
            link.settimeout(max(deadline - time.monotonic(), 0.1))
            if link.recv(1) == _ALL_HERE:
                link.settimeout(None)
                stack.pop_all()
                return {0: link}
    time.sleep(0.2)
    return {}


def _greeting(cluster: Cluster, worker: int) -> bytes:
    return b"%s %8d %8d" % (_GREETING, worker, cluster.size)


def _greet(link: socket.socket, greeting: bytes) -> bytes:
    link.settimeout(_GREETING_SECONDS)
    link.sendall(greeting)
    heard = link.recv(len(greeting))
    link.settimeout(None)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return heard


def _has_closed(link: socket.socket) -> bool:
    """A worker may be preempted while the chief still waits for another."""
    with contextlib.suppress(BlockingIOError):
        try:
            link.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)[0]
        except IndexError, ConnectionError:
            link.close()
            return True
    return False


def _resolves(endpoint: tuple[str, int]) -> bool:
    try:
        return bool(socket.getaddrinfo(*endpoint))
    except socket.gaierror:
        return False


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
