"""An S3-compatible bucket, with its errors as those of a file system."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from jetfleet_protocol.errors import JetfleetError


class Objects:
    def __init__(self, url: str, endpoint: str | None) -> None:
        try:
            import boto3
            from botocore.config import Config
        except ImportError:
            raise JetfleetError("s3_url needs boto3.", 'Run `pip install ".[s3]"` in the clone.') from None
        self._url, self._bucket, self._prefix = url, urlsplit(url).netloc, urlsplit(url).path.strip("/")
        # Other makers' stores often lack the newer checksums, and each file has a digest anyway.
        checksums = dict.fromkeys(("request_checksum_calculation", "response_checksum_validation"), "when_required")
        patience = Config(connect_timeout=5, read_timeout=30, retries={"mode": "standard"}, **checksums)
        self._client = boto3.client("s3", endpoint_url=endpoint, config=patience)

    def require_access(self) -> None:
        try:
            with self._translated():
                self._client.head_bucket(Bucket=self._bucket)
        except OSError as error:
            raise JetfleetError(
                f"Cannot use {error.strerror}.",
                "Create the bucket, and check s3_endpoint, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
            ) from None

    def has(self, name: str) -> bool:
        try:
            with self._translated():
                self._client.head_object(Bucket=self._bucket, Key=self._key(name))
        except FileNotFoundError:
            return False
        return True

    def put(self, name: str, source: Path) -> None:
        with self._translated():
            self._client.upload_file(str(source), self._bucket, self._key(name))

    def get(self, name: str, destination: Path) -> None:
        with self._translated():
            self._client.download_file(self._bucket, self._key(name), str(destination))

    def read(self, name: str, offset: int, length: int) -> bytes:
        with self._translated():
            span = f"bytes={offset}-{offset + length - 1}"
            return bytes(self._client.get_object(Bucket=self._bucket, Key=self._key(name), Range=span)["Body"].read())

    def drop(self, name: str) -> None:
        with self._translated():
            self._client.delete_object(Bucket=self._bucket, Key=self._key(name))

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}".lstrip("/")

    @contextmanager
    def _translated(self) -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError) as error:
            absent = isinstance(error, ClientError) and error.response["ResponseMetadata"]["HTTPStatusCode"] == 404
            raise OSError(errno.ENOENT if absent else errno.EIO, f"{self._url}: {error}") from None
