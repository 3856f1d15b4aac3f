"""Objects below a URL in S3, GCS or Azure, through obstore."""

import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from importlib.util import find_spec
from typing import Any, NamedTuple

from trainyard.config.schema import Config
from trainyard.errors import Refused, first_line
from trainyard.storage import is_url
from trainyard.timers import timer
from trainyard.versions import install_command

S3_SCHEMES = ("s3", "s3a")
SCHEMES = (*S3_SCHEMES, "gs", "az", "azure", "abfs", "abfss")
VARIABLES = ("AWS_", "GOOGLE_", "AZURE_")  # the beginnings of those that hold credentials and endpoints
RETRY_SECONDS = timer("STORE_RETRY", 60)
PART_BYTES, MOST_PARTS, PARTS_AT_ONCE = 16 << 20, 9000, 4
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, with AWS_REGION or AWS_ENDPOINT_URL",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}


class StoreError(Refused):
    def __init__(self, url: str, cause: str, advice: str = "") -> None:
        super().__init__(f"{url} cannot be used: {cause}. {advice}".rstrip())
        self.cause = cause


class Found(NamedTuple):
    size: int
    tag: str  # changes with the content
    modified: float


def _found(meta: Mapping[str, Any]) -> Found:
    return Found(meta["size"], meta["e_tag"] or "", meta["last_modified"].timestamp())


def _version(meta: Mapping[str, Any]) -> dict[str, str]:
    return {part: meta[part] for part in ("e_tag", "version") if meta[part]}


def store_urls(config: Config) -> list[str]:
    """Returns the keys that name a store, which the ranks will reach."""
    named = {name: [config[name] or ""] for name in ("checkpoint.store", "train.init_from", "train.branch_from")}
    named |= {"data.path": list(config.data.paths), "data.eval_path": list(config.data.eval_paths)}
    return [name for name, values in named.items() if any(map(is_url, values))]


@contextmanager
def with_store_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Lets this process reach a store as the ranks do, to which cluster.env may give the credentials."""
    before = {name: os.environ.get(name) for name in variables if name.startswith(VARIABLES) and name.isidentifier()}
    os.environ.update({name: variables[name] for name in before})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _profile() -> dict[str, Any]:
    """obstore reads variables alone. boto3 knows what `aws configure` and `aws sso login` have stored."""
    if "AWS_ACCESS_KEY_ID" in os.environ or "AWS_SKIP_SIGNATURE" in os.environ or not find_spec("boto3"):
        return {}
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session()
    if session.get_credentials() is None:
        raise PermissionError("no credentials were found")
    endpoint = session.client("s3").meta.endpoint_url
    # boto3 renews credentials that have less than ten minutes left.
    provider = Boto3CredentialProvider(session, ttl=timedelta(minutes=10))
    return {"credential_provider": provider, **({} if ".amazonaws." in endpoint else {"endpoint": endpoint})}


class ObjectStore:
    """Names are relative to the URL. Each method retries for a while, and then raises StoreError."""

    def __init__(self, url: str, in_haste: bool = False) -> None:
        """`in_haste` is for small requests whose failure must be known soon."""
        self.url, self.scheme = url.rstrip("/"), url.partition(":")[0]
        if self.scheme not in SCHEMES or not re.fullmatch(r"\w+://[^/:?#]+(/[^?#]*)?", url):
            forms = "Write s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX."
            raise StoreError(url, "it is not the URL of an object store", forms)
        if not find_spec("obstore"):
            raise StoreError(url, "obstore is not installed", f"Run: {install_command('store')}")
        from obstore.store import from_url

        retries: Any = {"max_retries": 2 if in_haste else 100, "retry_timeout": timedelta(seconds=RETRY_SECONDS)}
        # An endpoint that begins with http:// is the user's own choice.
        options: Any = {"allow_http": True, "timeout": timedelta(seconds=10 if in_haste else 5 * RETRY_SECONDS)}
        with self._explaining():
            profile = _profile() if self.scheme in S3_SCHEMES else {}
            self._store: Any = from_url(self.url, client_options=options, retry_config=retries, **profile)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Refused:
            raise
        except Exception as error:  # obstore's, Python's own and boto3's have no common base
            kind = "s3" if self.scheme in S3_SCHEMES else "gs" if self.scheme == "gs" else "az"
            raise StoreError(self.url, _cause(error), f"Check the URL, and {_CREDENTIALS[kind]}.") from error

    def list_below(self, folder: str) -> dict[str, Found]:
        with self._explaining():
            return {meta["path"]: _found(meta) for page in self._store.list(folder or None) for meta in page}

    def list_top(self, folder: str = "") -> dict[str, Found]:
        with self._explaining():
            return {meta["path"]: _found(meta) for meta in self._store.list_with_delimiter(folder or None)["objects"]}

    def read(self, name: str) -> tuple[bytes, Found, Any] | None:
        """Returns the content, what a listing would say, and the version for `replace`. None if it does not exist."""
        with self._explaining():
            try:
                answer = self._store.get(name)
            except FileNotFoundError:
                return None
            meta = answer.meta
            return bytes(answer.bytes()), _found(meta), _version(meta)

    def ranges(self, name: str, spans: Sequence[tuple[int, int]]) -> list[Any]:
        """Returns a buffer for each start and end. They are fetched side by side."""
        with self._explaining():
            starts, ends = zip(*spans, strict=True)
            return self._store.get_ranges(name, starts=starts, ends=ends, coalesce=0)

    def part(self, name: str, start: int, size: int, tag: str) -> bytes | None:
        """Returns None if the object is no longer the one with that tag."""
        from obstore.exceptions import PreconditionError

        with self._explaining():
            try:
                return bytes(self._store.get(name, options={"range": (start, start + size), "if_match": tag}).bytes())
            except (PreconditionError, FileNotFoundError):
                return None

    def chunks(self, name: str) -> Iterator[bytes]:
        with self._explaining():
            size = self._store.head(name)["size"]
        for start in range(0, size, PART_BYTES):
            yield bytes(self.ranges(name, [(start, min(size, start + PART_BYTES))])[0])

    def write(self, name: str, content: bytes) -> None:
        with self._explaining():
            self._store.put(name, content, use_multipart=False)

    def write_chunks(self, name: str, chunks: Iterable[bytes], size: int) -> None:
        """The object appears only once it is whole."""
        if size <= PART_BYTES:
            self.write(name, b"".join(chunks))
            return
        with self._explaining():
            part = max(PART_BYTES, size // MOST_PARTS)
            self._store.put(name, iter(chunks), chunk_size=part, max_concurrency=PARTS_AT_ONCE)

    def replace(self, name: str, content: bytes, version: Any) -> Any:
        """Writes only over that version or, for None, where there is nothing. Returns the new one, or else None."""
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        with self._explaining():
            try:
                return _version(self._store.put(name, content, mode=version or "create"))
            except (AlreadyExistsError, PreconditionError):
                return None

    def remove(self, names: Sequence[str]) -> None:
        with self._explaining():
            if names:
                self._store.delete(list(names))

    def try_writing(self) -> None:
        """Tries all that a run will do. Without conditional writes, two launches could both take a store."""
        name = f".trial-{uuid.uuid4().hex}"
        first = self.replace(name, b"first", None)
        try:
            second = self.replace(name, b"second", first)
            outdone = [self.replace(name, b"late", version) for version in (None, first)]
            is_sound = second and not any(outdone) and bytes(self.ranges(name, [(1, 3)])[0]) == b"ec"
        finally:
            self.remove([name])
        if not is_sound:
            raise StoreError(self.url, "its server ignores conditional writes", "Upgrade it, or name another store.")


def _cause(error: Exception) -> str:
    said, kind = str(error), type(error).__name__
    if code := re.search(r"<Code>(\w+)</Code>", said):
        return f"its server says {code[1]}"
    if kind in ("PermissionDeniedError", "UnauthenticatedError"):
        return "its server refuses the credentials"
    if place := re.search(r"\w+://[^/\s]+", said) if "error sending request" in said else None:
        return f"{place[0]} does not answer"
    return first_line(error)
