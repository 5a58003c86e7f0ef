"""A run folder in a bucket: the chief works in a local copy, which a thread keeps uploading."""

import contextlib
import json
import logging
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from pipeline.errors import Failure, InputError, Stopped
from pipeline.runtime import interruption
from pipeline.runtime.threads import in_threads
from pipeline.storage import cache, files, retry, staging, store
from pipeline.storage.cache import CacheSettings
from trainer.runs.checkpoint import KEEP
from trainer.runs.folder import LOGS, RunFolder

log = logging.getLogger(__name__)

SYNC_SECONDS = 10.0
BEAT_SECONDS = 4.0
REPLACED_BYTES_A_SECOND = 20_000  # For each file that grows.
_OWNER = ".owner"
_UNSENT = ".unsent"  # Marks a local copy whose last upload has not ended well.
_LATE = ("checkpoints/", "result.json")


class BucketFolder(RunFolder):
    """An object appears whole or not at all, so a checkpoint counts only once it is complete.

    A bucket may bill for each version of an object that it has replaced. So files that grow are
    kept small, and the larger they are, the less often they go up between checkpoints.
    """

    EVENT_FILE_BYTES = 2**20

    def __init__(self, url: str, settings: CacheSettings) -> None:
        super().__init__(url, cache.place(settings, "runs", url))
        self._token = uuid.uuid4().hex
        self._interrupt, self._is_lost = interruption.current(), False
        self._uploaded: dict[str, tuple[int, int, int]] = {}
        self._due: dict[str, float] = {}  # When a file that grows may next go up.

    def has_saved(self) -> bool:
        return any(found.name.startswith("checkpoints/step-") for found in self.store.objects())

    def check_writable(self) -> None:
        super().check_writable()
        self.store.write(name := f".check-{self._token}", b"")
        self.store.delete(name)

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Checks that the bucket can be written, and fetches what a resume needs."""
        lock = self.path.with_suffix(".claim")
        with (
            files.claim(lock, f"training in {self.url}", "--model_dir"),
            contextlib.ExitStack() as stack,
        ):
            self._await_owner()
            if is_unsent := (self.path / _UNSENT).exists():
                self._insist(self._beat)
            else:
                self._beat()
            stack.callback(self._release)
            stack.enter_context(self._repeating(self._keep_owning, BEAT_SECONDS))
            if not (is_unsent and self._take_up_unsent()):
                self._download()
            stack.callback(self._upload_all)  # A stop or a result is only as good as its upload.
            stack.enter_context(self._repeating(lambda: self._sync(False), SYNC_SECONDS))
            yield

    def note(self, **entries: object) -> None:
        """Uploaded at once, since the process may be about to end without another upload."""
        super().note(**entries)
        with contextlib.suppress(Failure):
            self.store.upload(self.path / "run.json", "run.json")

    def _upload_all(self) -> None:
        with files.writing(self.path):
            (self.path / _UNSENT).touch()
        self._insist(self._sync)
        (self.path / _UNSENT).unlink()

    def _insist(self, upload: Callable[[], None]) -> None:
        """For work that exists only here, even a refusal is worth some more attempts."""
        deadline = time.monotonic() + retry.SECONDS
        while True:
            try:
                return upload()
            except Failure as failure:
                if time.monotonic() >= deadline:
                    raise Stopped(
                        f"{str(failure).rstrip('.')}. The run is kept in {self.path}. On this "
                        "machine, the same command finishes the upload."
                    ) from failure
            time.sleep(retry.SECONDS / 10)

    def _take_up_unsent(self) -> bool:
        """Uploads the local copy, unless another machine has gone further or begun another run."""
        theirs, ours = self.record(), RunFolder(str(self.path)).record()
        names = {found.name for found in self.store.objects()}
        saved = {name for name in names if name.startswith("checkpoints/step-")}
        newest = max((f"checkpoints/{path.name}" for path in self.checkpoints.paths()), default="")
        is_same = not saved or all(theirs.get(key) == ours.get(key) for key in ("data", "settings"))
        if is_same and "result.json" not in names and max(saved, default="") <= newest:
            log.info("Finishing the upload of %s.", self.path)
            self._uploaded = dict.fromkeys(saved, (0, 0, 0))
            self._upload_all()
            return True
        aside = self.path.rename(f"{self.path}-{self._token[:8]}")
        log.warning("%s has changed since an upload failed. That copy is in %s.", self.url, aside)
        return False

    def _await_owner(self) -> None:
        """An owner that is alive rewrites its mark. One that was killed leaves it as it is."""
        mark, deadline = store.read_whole(self.store, _OWNER), time.monotonic() + 3 * BEAT_SECONDS
        while mark and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
            now = store.read_whole(self.store, _OWNER)
            if now and now != mark:
                raise InputError(
                    f"Another process is training in {self.url}. Stop it, or choose "
                    "another --model_dir."
                )
            mark = now

    def _beat(self) -> None:
        self.store.write(_OWNER, json.dumps([self._token, time.time()]).encode())

    def _keep_owning(self) -> None:
        mark = store.read_whole(self.store, _OWNER)
        if mark and json.loads(mark)[0] != self._token:  # We were frozen, and taken for dead.
            self._is_lost = True
            self._interrupt(InputError(f"Another process has taken over {self.url}."))
        self._beat()

    def _download(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        needed = [
            o
            for o in self.store.objects()
            if o.name in LOGS or o.name.startswith("checkpoints/step-")
        ]
        staging.mirror(self.store, needed, self.path)
        self.path.with_suffix(".journal").unlink()
        self._uploaded = self._local()

    def _release(self) -> None:
        if not (self.path / _UNSENT).exists():
            shutil.rmtree(self.path, ignore_errors=True)
        with contextlib.suppress(Failure):
            if not self._is_lost:
                self.store.delete(_OWNER)

    @contextlib.contextmanager
    def _repeating(self, task: Callable[[], None], seconds: float) -> Iterator[None]:
        def repeat() -> None:
            while not done.wait(seconds):
                try:
                    task()
                except (Failure, OSError) as error:
                    log.warning("%s Training goes on, and this is tried again.", error)

        done, thread = threading.Event(), threading.Thread(target=repeat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _local(self) -> dict[str, tuple[int, int, int]]:
        """(inode, size, time) of each file. A file that only grows keeps its inode."""
        found = {}
        for path in self.path.rglob("[!.]*.*"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                found[str(path.relative_to(self.path))] = (
                    status.st_ino,
                    status.st_size,
                    status.st_mtime_ns,
                )
        return found

    def _sync(self, everything: bool = True) -> None:
        """The record goes first, logs before the checkpoint that covers them, deletions last."""
        if self._is_lost:
            return
        late = {name: state for name, state in self._local().items() if name.startswith(_LATE)}
        early = {name: state for name, state in self._local().items() if not name.startswith(_LATE)}
        states = early | late
        changed = {name for name, state in states.items() if self._uploaded.get(name) != state}
        if not (everything or changed & late.keys()):
            changed = {name for name in changed if self._due.get(name, 0) <= time.monotonic()}

        def upload(name: str) -> None:
            with contextlib.suppress(FileNotFoundError):  # A newer checkpoint has replaced it.
                self._upload(name, states[name])

        steps = sorted(name for name in changed if name.startswith("checkpoints/step-"))
        rest = changed - {"run.json", "result.json", *steps}
        # A Spot node has 15 seconds, so what can goes at once, and the newest checkpoint soonest.
        for names in (
            changed & {"run.json"},
            rest,
            steps[-1:],
            steps[:-1],
            changed & {"result.json"},
        ):
            list(in_threads(upload, names))
        # The oldest make way only for newer ones that have arrived.
        saved = sorted(name for name in self._uploaded if name.startswith("checkpoints/step-"))
        for name in set(saved[:-KEEP]) - set(late):
            self.store.delete(name)
            del self._uploaded[name]

    def _upload(self, name: str, state: tuple[int, int, int]) -> None:
        inode, size, _ = self._uploaded.get(name, (None, 0, 0))
        if name in LOGS or name.startswith("tensorboard/"):
            self.store.append(self.path / name, name, size if inode == state[0] else 0, state[1])
            self._due[name] = time.monotonic() + state[1] / REPLACED_BYTES_A_SECOND
        else:
            self.store.upload(self.path / name, name)
        self._uploaded[name] = state


def open_folder(url: str, settings: CacheSettings) -> RunFolder:
    return BucketFolder(url, settings) if store.is_remote(url) else RunFolder(url)
