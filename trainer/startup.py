"""What comes before training: the workers meet, read their data, and agree on which run this is."""

import contextlib
import errno
import logging
import math
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pipeline import datasets, machine, retry, schema
from pipeline.errors import InputError
from pipeline.index import Dataset, FileSplit
from trainer import advice, checkpoint, cluster, console, defaults, hardware, splitting, weights
from trainer.bucket_folder import open_folder
from trainer.cluster import Cluster
from trainer.config import Config
from trainer.hardware import Hardware
from trainer.run_folder import RunFolder
from trainer.splitting import Division
from trainer.team import PATIENCE, Link, Team
from trainer.weights import Trained

log = logging.getLogger(__name__)

Arrays = dict[str, Any] | None

_LOCAL_SETTINGS = ("data", "cache_dir", "model_dir", "strategy", "join_timeout")


def start(config: Config, arrays: Arrays) -> dict[str, Any]:
    """Runs `config` to its end on this worker, and returns the result."""
    workers, folder = cluster.discover(), open_folder(defaults.model_dir(config), config)
    # Data that is missing is a mistake only in a new run, which of several workers the chief knows.
    if arrays is None and not (config.data and (workers.size > 1 or folder.record())):
        datasets.require(config)
    if result := folder.result():
        with _telling_callers(workers, result):
            _refuse_changes(config, arrays, folder)
        return _already_finished(folder, result)
    links = (
        cluster.meet(workers, config.join_timeout or config.hang_timeout)
        if workers.size > 1
        else {}
    )
    with Team(workers, links, config.hang_timeout) as team, contextlib.ExitStack() as stack:
        if workers.is_chief:
            stack.enter_context(folder.claim())
            if result := folder.result():  # Its upload has only now ended, or another process has.
                _refuse_changes(config, arrays, folder)
                return _already_finished(folder, team.finish(result))
        earlier, _ = team.broadcast(folder.earlier() if workers.is_chief else None)
        if team.over:  # The chief answered with the result, from a disk that this worker lacks.
            return _already_finished(folder, earlier)
        if earlier and arrays is None:
            _await_data(config, earlier)
        division, trained = _open_data(config, arrays, folder, earlier)
        machine.import_tensorflow()
        from trainer import devices, training

        common = _common_hardware(team, devices.hardware(config))
        config = _settings(config, division.dataset, folder, earlier, trained, common.replicas)
        config = defaults.for_devices(config, common, begun=bool(earlier))
        start_sum = checkpoint.weights_sha256(trained.arrays, "") if trained and links else None
        _agree(team, schema.plain(config) | division.record["data"] | {"weights": start_sum})
        team.at("starting TensorFlow", PATIENCE)
        result = training.run(config, division, folder, team, trained)
        team.at("uploading", math.inf)
        stack.close()
        result = team.finish(result)
    log.info("Finished: %s. The run is in %s.", console.summary(result), folder.url)
    return result


def _retry_for(config: Config) -> retry.Retry:
    """Gives up in time to save, before the run would count as hung."""
    return retry.Retry(min(retry.SECONDS, config.hang_timeout / 2))


def _await_data(config: Config, earlier: dict[str, Any]) -> None:
    """Data that is gone from where the run found it is on a disk that is away."""

    def look(path: str) -> None:
        if not os.path.exists(path) or (os.path.isdir(path) and not os.listdir(path)):
            raise OSError(errno.ENOENT, "the run's data is no longer there", path)

    path = datasets.locate(config.data or "")
    if os.path.isabs(path) and path == earlier["settings"]["data"]:
        _retry_for(config)(look, path)


def _open_data(
    config: Config, arrays: Arrays, folder: RunFolder, earlier: dict[str, Any]
) -> tuple[Division, Trained | None]:
    """The run's data, and the weights that a new run starts from."""
    if earlier and earlier["settings"]["task"] == "regression":
        config = replace(config, task=config.task or "regression")
    whole, shared = datasets.open_whole(config, arrays), _retry_for(config)
    train, validation = (
        replace(split, retry=shared) if isinstance(split, FileSplit) else split
        for split in whole.splits.values()
    )
    whole = replace(whole, train=train, validation=validation)
    if earlier:
        return splitting.for_resume(whole, earlier, folder.url), None
    trained = None
    if config.weights:
        trained = splitting.with_history(weights.load(config.weights, config), whole)
    return splitting.for_new_run(whole, config.holdout, trained), trained


def _settings(
    config: Config,
    dataset: Dataset,
    folder: RunFolder,
    earlier: dict[str, Any],
    trained: Trained | None = None,
    replicas: int = 1,
) -> Config:
    """The resolved settings. Refuses what contradicts the earlier run."""
    if not earlier:
        return defaults.resolve(config, dataset, trained=trained, replicas=replicas)
    before = defaults.stored(earlier["settings"])
    if earlier["format"] == 1:
        config = defaults.as_begun(config, before)
    config = defaults.resolve(config, dataset, before)
    may_change = advice.STEADYING if earlier.get("diverged") else ()
    if refusal := advice.refusal(folder.url, before, config, may_change):
        raise InputError(refusal)
    return config


def _refuse_changes(config: Config, arrays: Arrays, folder: RunFolder) -> None:
    """A finished run's result answers only the command that made it."""
    earlier = folder.earlier()
    _settings(config, _open_data(config, arrays, folder, earlier)[0].dataset, folder, earlier)


def _common_hardware(team: Team, own: Hardware) -> Hardware:
    """Waits, for as long as they stay alive, until all workers have their data."""
    workers = [Hardware(*values) for values in team.gather(own)]
    return Hardware(*team.broadcast(hardware.together(workers))[0])


def _agree(team: Team, facts: dict[str, Any]) -> None:
    """Refuses workers whose settings, data or starting weights differ from the chief's."""
    first, *others = team.gather({k: v for k, v in facts.items() if k not in _LOCAL_SETTINGS})
    for worker, theirs in enumerate(others, 1):
        if changes := schema.differences(first, theirs, "is {} on the chief, but {}"):
            raise InputError(f"The workers disagree: {'; '.join(changes)} on worker {worker}.")
    team.broadcast(None)


def _already_finished(folder: RunFolder, result: dict[str, Any]) -> dict[str, Any]:
    log.info("The run in %s has already finished: %s.", folder.url, console.summary(result))
    return result


@contextlib.contextmanager
def _telling_callers(workers: Cluster, result: dict[str, Any]) -> Iterator[None]:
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
