"""A Store in Amazon S3, or in any service that speaks its protocol, through boto3."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.api_core.exceptions import RetryError
from google.api_core.retry import Retry, if_exception_type

from pipeline.errors import Failure, InputError
from pipeline.storage import store
from pipeline.storage.store import Digest, Object

try:
    import boto3
    from boto3.exceptions import Boto3Error
    from botocore import exceptions as errors
    from botocore.config import Config
except ImportError:
    raise InputError("s3:// needs this package's s3 extra: pip install '.[s3]'") from None

ATTEMPTS = 20  # With pauses of up to 20 s, which come to about two and a half minutes.
RETRY_SECONDS = 300.0
SILENCE_SECONDS = 15.0  # After which a request is made again.
_REFUSED = ("403", "AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch")
_ABSENT = ("404", "NoSuchKey", "NoSuchBucket")


class Folder:
    """A prefix in a bucket. AWS_ENDPOINT_URL names a service other than Amazon's."""

    def __init__(self, url: str) -> None:
        self.url, (self._bucket, self._prefix) = url.rstrip("/"), store.bucket_and_prefix(url)
        # boto3 retries a request, but not a body that is cut short or falls silent.
        broken = errors.IncompleteReadError, errors.ResponseStreamingError, errors.ReadTimeoutError
        self._retry = Retry(if_exception_type(*broken), 0.2, 20, timeout=RETRY_SECONDS)
        with self._errors():
            session = boto3.Session()
            # A short first contact, so that a mistake does not sit through minutes of retries.
            quick, self._client = (_client(session, attempts) for attempts in (3, ATTEMPTS))
            quick.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)

    def names(self) -> set[str]:
        return {found.name.partition("/")[0] for found in self.objects()}

    def objects(self) -> Iterator[Object]:
        pages = self._client.get_paginator("list_objects_v2")
        with self._errors():
            for page in pages.paginate(Bucket=self._bucket, Prefix=self._prefix):
                for found in page.get("Contents", ()):
                    if not found["Key"].endswith("/"):  # The console's stand-in for a folder.
                        name = found["Key"].removeprefix(self._prefix)
                        yield Object(name, found["Size"], found["ETag"].strip('"'))

    def find(self, name: str) -> Object | None:
        head = self._head(name)
        return Object(name, head["ContentLength"], head["ETag"].strip('"')) if head else None

    def read(self, name: str, start: int, length: int) -> bytes:
        def attempt() -> bytes:
            span = f"bytes={start}-{start + length - 1}"
            return self._client.get_object(**self._key(name), Range=span)["Body"].read()

        with self._errors(), _unless("InvalidRange"):
            return self._retry(attempt)() if length else b""
        return b""

    def new_digest(self) -> Digest:
        return hashlib.md5(usedforsecurity=False)

    def confirms(self, found: Object, digest: Digest) -> bool:
        """The tag is no MD5 if the object came in parts, or is encrypted with a key of KMS."""
        if digest.digest().hex() == found.tag:
            return True
        head = self._head(found.name)
        is_opaque = "-" in found.tag or "kms" in head.get("ServerSideEncryption", "")
        return is_opaque and head.get("ETag", "").strip('"') == found.tag

    def write(self, name: str, data: bytes) -> None:
        """boto3 sends a checksum with each upload."""
        with self._errors():
            self._client.put_object(**self._key(name), Body=data)

    def upload(self, path: Path, name: str) -> None:
        with self._errors(), path.open("rb") as file:
            self._client.upload_fileobj(file, **self._key(name))

    def append(self, path: Path, name: str, start: int, stop: int) -> None:
        """S3 cannot join a few bytes on, so all of them travel."""
        self.write(name, path.read_bytes()[:stop])

    def delete(self, name: str) -> None:
        with self._errors():
            self._client.delete_object(**self._key(name))

    def _key(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    def _head(self, name: str) -> dict[str, Any]:
        with self._errors(), _unless(*_ABSENT):
            return self._client.head_object(**self._key(name))
        return {}

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except errors.NoCredentialsError, errors.PartialCredentialsError, errors.ProfileNotFound:
            raise InputError(
                f"No valid credentials for {self.url}. Run 'aws configure', set AWS_ACCESS_KEY_ID "
                "and AWS_SECRET_ACCESS_KEY, or give the pod a role."
            ) from None
        except errors.ParamValidationError as error:
            raise InputError(f"{self.url} cannot be used: {str(error)[:300]}") from None
        except errors.ClientError as error:
            if _code(error) in _REFUSED:
                raise InputError(f"Access to {self.url} is refused: {error}") from None
            if _code(error) in _ABSENT:
                raise InputError(
                    f"The bucket of {self.url}, or an object in it, does not exist."
                ) from None
            raise Failure(f"{self.url} keeps failing: {str(error)[:300]}") from error
        except (errors.BotoCoreError, Boto3Error, RetryError) as error:
            raise Failure(f"{self.url} keeps failing: {str(error)[:300]}") from error


def _client(session: boto3.Session, attempts: int) -> Any:
    config = Config(
        retries={"mode": "standard", "total_max_attempts": attempts},
        max_pool_connections=store.CONNECTIONS,
        connect_timeout=5,
        read_timeout=SILENCE_SECONDS,
        response_checksum_validation="when_required",  # A range has no checksum of its own.
    )
    return session.client("s3", config=config)


def _code(error: errors.ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


@contextlib.contextmanager
def _unless(*codes: str) -> Iterator[None]:
    """Suppresses the errors that have these codes."""
    try:
        yield
    except errors.ClientError as error:
        if _code(error) not in codes:
            raise
