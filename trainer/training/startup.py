"""What comes before training: the workers meet, read their data, and agree on which run this is."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterator
from dataclasses import replace

from pipeline.errors import InputError
from pipeline.runtime import machine, schema
from pipeline.runtime.schema import Values
from pipeline.sources import datasets
from pipeline.sources.crew import Crew
from trainer.config import defaults, hardware, precision
from trainer.config.hardware import Hardware
from trainer.distributed import cluster
from trainer.distributed.cluster import Cluster
from trainer.distributed.team import PATIENCE, Link, Team
from trainer.runs import checkpoint
from trainer.runs.bucket_folder import open_folder
from trainer.runs.folder import Record, RunFolder
from trainer.tasks.known import summary
from trainer.tasks.task import Scores
from trainer.training.request import Request

log = logging.getLogger(__name__)

_LOCAL_SETTINGS = (
    "loader_workers",
    "data",
    "validation_data",
    "labels",
    "cache_dir",
    "cache_limit",
    "model_dir",
    "strategy",
    "join_timeout",
)
# For a program's next run: TensorFlow never gives back the port on which the workers met.
_kept_links: dict[Cluster, dict[int, Link]] = {}


def start(request: Request) -> Scores:
    """Runs the request to its end on this worker, and returns the result."""
    data, timeout = request.data, request.devices.hang_timeout
    workers = cluster.discover(request.devices.strategy)
    folder = open_folder(defaults.model_dir(request.given), data)
    # Data that is missing is a mistake only in a new run, which of several workers the chief knows.
    if request.arrays is None and not (data.data and (workers.size > 1 or folder.record())):
        datasets.require(data)
    kept = _kept_links.pop(workers, {})
    if not kept and (result := folder.result()):
        with _telling_callers(workers, result):
            request.refuse_changes(folder)
        return _already_finished(folder, result)
    wait = request.devices.join_timeout or timeout
    met = cluster.meet(workers, wait) if workers.size > 1 and not kept else {}
    links = kept or {worker: Link(connection) for worker, connection in met.items()}
    result = _run_together(request, folder, Team(workers, links, timeout))
    _kept_links[workers] = links
    return result


def _run_together(request: Request, folder: RunFolder, team: Team) -> Scores:
    workers = team.cluster
    with team, contextlib.ExitStack() as stack:
        if workers.is_chief:
            stack.enter_context(folder.claim())
            if result := folder.result():  # Its upload has only now ended, or another process has.
                request.refuse_changes(folder)
                return _already_finished(folder, team.finish(result))
        earlier, _ = team.broadcast(folder.earlier() if workers.is_chief else None)
        if team.over:  # The chief answered with the result, from a disk that this worker lacks.
            return _already_finished(folder, earlier)
        result = _agree_and_train(request, earlier, folder, team)
        team.at("uploading", math.inf)
        stack.close()
        result = team.finish(result)
    log.info("Finished: %s. The run is in %s.", summary(result), folder.url)
    return result


def _agree_and_train(
    request: Request, earlier: Record, folder: RunFolder, team: Team
) -> Scores | None:
    request.await_data(earlier)
    division, trained = request.open_data(earlier, _crew(request, folder, team))
    machine.import_tensorflow()
    from trainer.distributed import devices
    from trainer.training import assembly

    common = _common_hardware(team, devices.hardware(request.devices))
    settings = request.settings(division.dataset, common, earlier, trained)
    defaults.check_devices(settings, common.replicas, begun=bool(earlier))
    precision.comment(
        settings.model.precision, earlier.get("settings", {}).get("precision"), common
    )
    start_sum = checkpoint.weights_sha256(trained.arrays, "") if trained and team.links else None
    _agree(
        team,
        settings.plain()
        | division.record["data"]
        | {"weights": start_sum}
        | request.extras.record(),
    )
    team.at("starting TensorFlow", PATIENCE)
    return assembly.train(settings, division, folder, team, trained, request.extras)


def _crew(request: Request, folder: RunFolder, team: Team) -> Crew:
    """Workers share their scans of a bucket only if all of them read the same one alike."""
    alone = Crew(shelf=folder.store, writes=team.cluster.is_chief)
    if len(set(team.exchange(ascii((request.data.data, request.data.hints)).encode()))) > 1:
        return alone
    return replace(alone, index=team.cluster.index, size=team.cluster.size, exchange=team.exchange)


def _common_hardware(team: Team, own: Hardware) -> Hardware:
    """Waits, for as long as they stay alive, until all workers have their data."""
    workers = [Hardware(*values) for values in team.gather(own)]
    return Hardware(*team.broadcast(hardware.together(workers))[0])


def _agree(team: Team, own: Values) -> None:
    """Refuses workers whose settings, data or starting weights differ from the chief's."""
    first, *others = team.gather({k: v for k, v in own.items() if k not in _LOCAL_SETTINGS})
    for worker, theirs in enumerate(others, 1):
        if changes := schema.differences(first, theirs, "is {} on the chief, but {}"):
            raise InputError(f"The workers disagree: {'; '.join(changes)} on worker {worker}.")
    team.broadcast(None)


def _already_finished(folder: RunFolder, result: Scores) -> Scores:
    log.info("The run in %s has already finished: %s.", folder.url, summary(result))
    return result


@contextlib.contextmanager
def _telling_callers(workers: Cluster, result: Scores) -> Iterator[None]:
    """For a moment, the chief gives the result to workers that cannot see its folder."""
    if workers.size == 1 or not workers.is_chief:
        yield
        return
    with cluster.listening(workers) as server:
        told: list[object] = []  # Kept, so that their connections stay open.
        checked = threading.Event()

        def answer() -> None:
            last_call = time.monotonic()
            for called in cluster.callers(server, workers):
                for link in called.values():
                    cluster.release(link)
                    Link(link).send("result", result)
                    told.append(link)
                    last_call = time.monotonic()
                is_quiet = checked.is_set() and time.monotonic() - last_call > 2
                if is_quiet or len(told) == workers.size - 1:
                    return

        thread = threading.Thread(target=answer, daemon=True)
        thread.start()
        try:
            yield
        finally:
            checked.set()
            thread.join()
