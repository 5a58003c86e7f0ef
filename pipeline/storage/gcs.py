"""A Store in Google Cloud Storage, through google-cloud-storage."""

import contextlib
import os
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
from pipeline.storage.store import Object

CONNECTIONS = 16
FIRST_CONTACT_SECONDS = 8.0
RETRY_SECONDS = 300.0
_TAIL = ".tail"


class Folder:
    """A prefix in a bucket."""

    def __init__(self, url: str) -> None:
        bucket, _, path = url.partition("://")[2].partition("/")
        self.url, self._prefix = url.rstrip("/"), path.strip("/") and path.strip("/") + "/"
        self._retry = DEFAULT_RETRY.with_delay(0.2, 20).with_timeout(RETRY_SECONDS)
        if not bucket[:1].isalnum() or not bucket[-1].isalnum():
            raise InputError(f"{url} names no bucket. Write gs://BUCKET/PATH.")
        with self._errors():
            client = storage.Client(project=None)
            if not client._http.is_mtls:  # The default pool holds only 10 connections.
                client._http.mount(
                    "https://", requests.adapters.HTTPAdapter(pool_maxsize=CONNECTIONS)
                )
            self._bucket = client.bucket(bucket)
            # A short first contact, so that a mistake does not sit through minutes of retries.
            quick = self._retry.with_timeout(FIRST_CONTACT_SECONDS)
            list(self._bucket.list_blobs(1, prefix=self._prefix, timeout=5, retry=quick))

    def names(self) -> set[str]:
        return {found.name.partition("/")[0] for found in self.objects()}

    def objects(self) -> Iterator[Object]:
        """Everything below the folder, over any number of pages."""
        fields = "items(name,size,crc32c),nextPageToken"
        with self._errors():
            for blob in self._bucket.list_blobs(
                prefix=self._prefix, fields=fields, retry=self._retry
            ):
                if not blob.name.endswith("/"):  # The console's stand-in for an empty folder.
                    yield Object(blob.name.removeprefix(self._prefix), blob.size, blob.crc32c)

    def find(self, name: str) -> Object | None:
        with self._errors():
            blob = self._bucket.get_blob(self._prefix + name, retry=self._retry)
        return blob and Object(name, blob.size, blob.crc32c)

    def read(self, name: str, start: int, length: int) -> bytes:
        """A range as it is stored. The service has a checksum only for the whole object."""
        download = self._blob(name).download_as_bytes
        with self._errors():
            # Retried from outside: the library's own retries miss a body that is cut short.
            return (
                length
                and self._retry(download)(
                    start=start,
                    end=start + length - 1,
                    raw_download=True,
                    checksum=None,
                    retry=None,
                )
            ) or b""

    def upload(self, path: Path, name: str) -> None:
        """The object appears only once it is whole, and its checksum agrees."""
        with self._errors(), path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            self._blob(name).upload_from_file(file, size=size, checksum="crc32c", retry=self._retry)

    def write(self, name: str, data: bytes) -> None:
        with self._errors():
            self._blob(name).upload_from_string(data, checksum="crc32c", retry=self._retry)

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
                self.write(_TAIL, data)
                whole = self._blob(name)
                whole.content_type = blob.content_type
                whole.compose(
                    [blob, self._blob(_TAIL)], if_generation_match=blob.generation, retry=None
                )
                self.delete(_TAIL)

        with self._errors():
            self._retry(attempt)()

    def delete(self, name: str) -> None:
        with self._errors(), contextlib.suppress(api.NotFound):
            self._blob(name).delete(retry=self._retry)

    def _blob(self, name: str) -> storage.Blob:
        return self._bucket.blob(self._prefix + name)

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
