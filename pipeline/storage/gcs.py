"""A Store in Google Cloud Storage, through google-cloud-storage."""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import requests.adapters
from google.api_core import exceptions as api
from google.auth import exceptions as auth
from google.cloud import storage
from google.cloud.storage.exceptions import DataCorruption
from google.cloud.storage.retry import DEFAULT_RETRY
from requests import RequestException

from pipeline.errors import Failure, InputError
from pipeline.storage import checksums, store
from pipeline.storage.store import Digest, Object

FIRST_CONTACT_SECONDS = 8.0
RETRY_SECONDS = 300.0
SILENCE_SECONDS = 15.0  # After which a read is made again.
WRITE_SECONDS = 1.0  # The service takes one write a second to each name.


class Folder:
    """A prefix in a bucket."""

    def __init__(self, url: str) -> None:
        self.url, (bucket, self._prefix) = url.rstrip("/"), store.bucket_and_prefix(url)
        self._retry = DEFAULT_RETRY.with_delay(0.2, 20).with_timeout(RETRY_SECONDS)
        self._written: dict[str, float] = {}  # When each name last was.
        with self._errors():
            client = storage.Client(project=None)
            # The default pool holds only 10 connections.
            for scheme in () if client._http.is_mtls else ("https://", "http://"):
                adapter = requests.adapters.HTTPAdapter(pool_maxsize=store.CONNECTIONS)
                client._http.mount(scheme, adapter)
            self._bucket = client.bucket(bucket)
            # A short first contact, so that a mistake does not sit through minutes of retries.
            quick = self._retry.with_timeout(FIRST_CONTACT_SECONDS)
            list(self._bucket.list_blobs(1, prefix=self._prefix, timeout=5, retry=quick))

    def names(self) -> set[str]:
        return {found.name.partition("/")[0] for found in self.objects()}

    def objects(self) -> Iterator[Object]:
        """Everything below the folder, over any number of pages."""
        fields = "items(name,size,crc32c,contentEncoding),nextPageToken"
        with self._errors():
            for blob in self._bucket.list_blobs(
                prefix=self._prefix, fields=fields, retry=self._retry
            ):
                if not blob.name.endswith("/"):  # The console's stand-in for an empty folder.
                    yield self._object(blob)

    def find(self, name: str) -> Object | None:
        with self._errors():
            blob = self._bucket.get_blob(self._prefix + name, retry=self._retry)
        return blob and self._object(blob)

    def read(self, name: str, start: int, length: int) -> bytes:
        """The service has a checksum only for the whole object."""
        if not length:
            return b""
        with self._errors(), contextlib.suppress(api.RequestRangeNotSatisfiable):
            # Retried from outside: the library's own retries miss a body that is cut short.
            return self._retry(self._blob(name).download_as_bytes)(
                start=start,
                end=start + length - 1,
                raw_download=True,
                single_shot_download=True,  # Or Python handles every 8 KB.
                checksum=None,
                timeout=SILENCE_SECONDS,
                retry=None,
            )
        return b""

    def new_digest(self) -> Digest:
        return checksums.new()

    def confirms(self, found: Object, digest: Digest) -> bool:
        return checksums.as_text(digest) == found.tag

    def upload(self, path: Path, name: str) -> None:
        """The object appears only once it is whole, and its checksum agrees."""
        with self._errors(), path.open("rb") as file, self._in_turn(name) as blob:
            size = os.fstat(file.fileno()).st_size
            blob.upload_from_file(file, size=size, checksum="crc32c", retry=self._retry)

    def write(self, name: str, data: bytes) -> None:
        with self._errors(), self._in_turn(name) as blob:
            blob.upload_from_string(data, checksum="crc32c", retry=self._retry)

    def append(self, path: Path, name: str, start: int, stop: int) -> None:
        """Only the new bytes travel: the service joins them on. A retry finds them there."""

        def attempt() -> None:
            blob = self._bucket.get_blob(self._prefix + name, retry=None) if start else None
            have = blob.size if blob and start <= blob.size <= stop else 0
            with path.open("rb") as file:
                file.seek(have)
                data = file.read(stop - have)
            if not (blob and have):
                self.write(name, data)
            elif data:
                self.write(tail, data)
                with self._in_turn(name) as whole:
                    whole.content_type, parts = blob.content_type, [blob, self._blob(tail)]
                    whole.compose(parts, if_generation_match=blob.generation, retry=None)

        tail = f".tail-{uuid.uuid4().hex}"
        with self._errors():
            self._retry(attempt)()
        if self._written.pop(tail, None):
            self.delete(tail)

    def delete(self, name: str) -> None:
        with self._errors(), contextlib.suppress(api.NotFound):
            self._blob(name).delete(retry=self._retry)

    def _blob(self, name: str) -> storage.Blob:
        return self._bucket.blob(self._prefix + name)

    def _object(self, blob: storage.Blob) -> Object:
        name = blob.name.removeprefix(self._prefix)
        return Object(name, blob.size, blob.crc32c, blob.content_encoding == "gzip")

    @contextlib.contextmanager
    def _in_turn(self, name: str) -> Iterator[storage.Blob]:
        """The blob, once it may be written again."""
        if name in self._written:
            time.sleep(max(self._written[name] + WRITE_SECONDS - time.monotonic(), 0))
        yield self._blob(name)
        self._written[name] = time.monotonic()

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (auth.RefreshError, api.Unauthorized) as error:
            # There are credentials, so a token has expired or its server has failed.
            raise Failure(
                f"The credentials for {self.url} could not be renewed: {str(error)[:300]}. If this "
                "lasts, run 'gcloud auth application-default login', or check the service account."
            ) from error
        except auth.DefaultCredentialsError:
            raise InputError(
                f"No valid credentials for {self.url}. Run 'gcloud auth application-default "
                "login', set GOOGLE_APPLICATION_CREDENTIALS, or give the pod a service account."
            ) from None
        except (api.Forbidden, api.BadRequest) as error:
            raise InputError(f"Access to {self.url} is refused: {error.message}") from None
        except api.NotFound:
            raise InputError(
                f"The bucket of {self.url}, or an object in it, does not exist."
            ) from None
        except (api.GoogleAPIError, auth.TransportError, DataCorruption, RequestException) as error:
            cause = getattr(error, "cause", None) or error
            raise Failure(f"{self.url} keeps failing: {str(cause)[:300]}") from error
