"""Requests to an object store or a web server, and saying why one failed."""

from __future__ import annotations

import contextlib
import html.parser
import json
import os
import re
from collections.abc import Iterator
from typing import Any, Dict, NamedTuple, Optional
from urllib.parse import quote, unquote, urlsplit

from headrace.errors import DatasetError
from headrace.storage.base import StorageError
from headrace.storage.clients import (
    AccessDenied,
    bucket_client,
    no_credentials,
    obstore,
    web_client,
)
from headrace.storage.relay import fork_safe
from headrace.storage.retrying import (
    BUSY_STATUSES,
    Busy,
    Reconnect,
    ServerDown,
    answer_to,
    asked_wait,
    retried,
)
from headrace.urls import without_secrets

STREAMED_BYTES = 1 << 19
MANIFEST = "metadata.json"
NO_TAG = "1970-01-01 00:00:00+00:00"
"""What obstore gives for a file with neither an ETag nor a date."""
REGION_HEADER = "x-amz-bucket-region"


class Object(NamedTuple):
    size: int
    tag: str
    """Changes whenever the bytes do."""

    @classmethod
    def of(cls, meta: Any) -> Object:
        return cls(meta["size"], (meta["e_tag"] or str(meta["last_modified"])).strip('"'))


Listing = Dict[str, Optional[Object]]
"""By name: FOLDER, a file's Object, or None for a file that has yet to be asked about."""
FOLDER = Object(-1, "")


class Store:
    """A bucket. Paths have no leading slash."""

    def __init__(self, top: str) -> None:
        self.top, self.name = top, without_secrets(top)
        self._client: Any = None
        self._region: str | None = None
        self.busy_until = 0.0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_client": None}

    @property
    def client(self) -> Any:
        self._client = client = self._client or self._connect()
        return client

    def disconnect(self) -> None:
        self._client = None

    @fork_safe
    @retried
    def list(self, path: str) -> Listing:
        """Empty where there is no such folder."""
        with self._translating_errors(path):
            found = obstore().list_with_delimiter(self.client, path or None)
        files = {each["path"]: Object.of(each) for each in found["objects"] if each["path"] != path}
        entries = {**files, **dict.fromkeys(found["common_prefixes"], FOLDER)}
        return {key.rpartition("/")[2]: entry for key, entry in entries.items()}

    @fork_safe
    @retried
    def head(self, path: str) -> Object | None:
        with contextlib.suppress(FileNotFoundError), self._translating_errors(path):
            return Object.of(obstore().head(self.client, path))
        return None

    @fork_safe
    @retried
    def get(
        self, path: str, span: tuple[int, int] | None = None, into: bytes | None = None
    ) -> tuple[Any, Object]:
        """The bytes from the first offset up to the second, and what they are part of.

        With `into`, they go to that file in their place, and are never held whole.
        """
        with self._translating_errors(path):
            answer = obstore().get(self.client, path, options={"range": span} if span else None)
            found = Object.of(answer.meta)
            if into is None:
                return memoryview(answer.bytes()), found
            with open(into, "wb") as file:
                file.writelines(answer.stream(min_chunk_size=STREAMED_BYTES))
            return memoryview(b""), found

    @retried
    def put(self, path: str, file: os.PathLike[str]) -> None:
        """The object appears whole or not at all."""
        with self._translating_errors(path), open(file, "rb") as stream:
            obstore().put(self.client, path, stream)

    def has_ranges(self, path: str) -> bool:
        return True

    @contextlib.contextmanager
    def _translating_errors(self, path: str) -> Iterator[None]:
        """obstore has one type for most faults, so the store's own code in the text must tell."""
        try:
            yield
        except (obstore().exceptions.BaseError, FileNotFoundError, PermissionError) as error:
            text, place = str(error), f"{self.name}/{path}"
            if "Error performing token request" in text:
                raise no_credentials(self.name, "the request for an access token failed") from None
            if "External AWS credential provider" in text:
                raise no_credentials(self.name, text.partition("provider: ")[2]) from None
            if re.search("ExpiredToken|TokenRefreshRequired", text):
                raise Reconnect(*no_credentials(self.name, "they have expired").args) from None
            if re.search("NoSuchBucket|ContainerNotFound|bucket does not exist", text):
                raise StorageError(f"There is no bucket {self.name}. Check its name.") from None
            if isinstance(error, FileNotFoundError):
                raise FileNotFoundError(2, "No such object", place) from None
            if re.search(r"\b(401 Unauthorized|403 Forbidden)", text):
                raise AccessDenied(
                    f"Access to {place} is denied. Check the credentials, and that they may read "
                    "it."
                ) from None
            if "Range request not supported" in text:
                raise NoRanges(
                    f"{self.name} cannot send part of a file. Download {place}."
                ) from None
            if re.search("(?i)ConnectError|ConnectionRefused|dns error|kind: Connect", text):
                raise ServerDown(
                    f"Cannot reach the server of {place}. Check the address, the endpoint and the "
                    "network."
                ) from None
            self._heed_headers(text)
            cause = re.sub(
                r"\w+://\S+", lambda url: without_secrets(url[0]), text.partition("\n")[0]
            )
            raise (ServerDown if re.search(r"after \d+ retries", text) else StorageError)(
                f"The server of {place} keeps failing: {cause[:300]}. Try again later."
            ) from None

    def _heed_headers(self, failure: str) -> None:
        """Raise what has the request made again, if the server says when or where."""
        found = re.search(
            r"Error performing ([A-Z]+) (http\S+) in .*? - "
            r"(?:Received redirect|Server returned non-2xx status code: (\d+))",
            failure,
        )
        if not found:
            return
        status = int(found[3] or 301)
        if status in BUSY_STATUSES:
            now, headers = answer_to(found[1], found[2], self._headers())
            if status == now == 503 and asked_wait(headers) is None:  # an outage
                return
            raise Busy(status, headers) from None
        if status in (301, 400) and self.top.startswith("s3"):
            named = re.search(r"<Region>([\w-]+)<", failure)
            region = named[1] if named else answer_to(found[1], found[2], {})[1][REGION_HEADER]
            self._region = region or self._region
            if named or status == 301:
                raise Reconnect(
                    f"{self.name} is in {f'the region {region}' if region else 'another region'}. "
                    "Set AWS_REGION to it, and check that AWS_ENDPOINT_URL names no other."
                ) from None
            if found[1] == "HEAD":  # no body says whether the region or the expiry is at fault
                raise Reconnect(
                    f"The server of {self.name} refuses the request (HTTP 400). Check AWS_REGION, "
                    "and that the credentials have not expired."
                ) from None

    def _headers(self) -> dict[str, str]:
        return {}

    def _connect(self) -> Any:
        return bucket_client(self.top, self._region)


class NoRanges(StorageError):
    pass


class WebServer(Store):
    """Its folders are those with a pack's list of files, or with an index page."""

    @fork_safe
    @retried
    def list(self, path: str) -> Listing:
        with contextlib.suppress(FileNotFoundError, AccessDenied):
            page = bytes(self._get_page(path)).decode(errors="replace")
            links = _Links()
            links.feed(page)
            if links.names:
                return links.names
        return {}

    @fork_safe
    @retried
    def head(self, path: str) -> Object | None:
        """A folder's index page is no file, and may not state its length."""
        if "." not in path.rpartition("/")[2] and not re.search(r"\d-of-\d", path):
            return None
        with contextlib.suppress(FileNotFoundError), self._translating_errors(path):
            answer = obstore().get(self.client, path, options={"head": True})
            is_page = "text/html" in answer.attributes.get("Content-Type", "")
            return None if is_page else Object.of(answer.meta)
        return None

    def put(self, path: str, file: os.PathLike[str]) -> None:
        raise DatasetError(f"{self.name} cannot be written to. Give an s3://, gs:// or az:// URL.")

    def has_ranges(self, path: str) -> bool:
        if not hasattr(self, "_has_ranges"):
            try:
                self._has_ranges = bool(self.get(path, (0, 1)))
            except NoRanges:
                self._has_ranges = False
        return self._has_ranges

    def _get_page(self, path: str) -> Any:
        with self._translating_errors(path):
            answer = obstore().get(self.client, path)
            return (
                answer.bytes() if "text/html" in answer.attributes.get("Content-Type", "") else b""
            )

    def _connect(self) -> Any:
        return web_client(self.top, {})


class _Links(html.parser.HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.names: Listing = {}

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        found = re.fullmatch(r"(?:\./)?([^/?#:]+)(/?)", dict(attrs).get("href") or "")
        if tag == "a" and found and not re.search(r"/|^\.\.?$", unquote(found[1])):
            self.names[unquote(found[1])] = FOLDER if found[2] else None


class HubDataset(WebServer):
    """A dataset repository on the Hugging Face Hub, held to the commit that it had when opened."""

    def __init__(self, top: str) -> None:
        super().__init__(top)
        self.name = top
        self._repository, _, revision = top[len("hf://datasets/") :].partition("@")
        self._commit = self._commit_of(unquote(revision) or None)

    @retried
    def _commit_of(self, revision: str | None) -> str:
        with self._hub_api() as api:
            return api.dataset_info(self._repository, revision=revision).sha

    @retried
    def list(self, path: str) -> Listing:
        from huggingface_hub.errors import EntryNotFoundError

        with self._hub_api() as api, contextlib.suppress(EntryNotFoundError):
            entries = api.list_repo_tree(
                self._repository, path or None, revision=self._commit, repo_type="dataset"
            )
            return {
                e.path.rpartition("/")[2]: Object(e.size, self._commit)
                if hasattr(e, "size")
                else FOLDER
                for e in entries
            }
        return {}

    def head(self, path: str) -> Object | None:
        folder, _, name = path.rpartition("/")
        found = self.list(folder).get(name)
        return None if found == FOLDER else found

    def get(
        self, path: str, span: tuple[int, int] | None = None, into: bytes | None = None
    ) -> tuple[Any, Object]:
        data, found = super().get(path, span, into)
        return data, found._replace(tag=self._commit)

    def _connect(self) -> Any:
        import huggingface_hub as hub

        url = f"{hub.constants.ENDPOINT}/datasets/{self._repository}/resolve/{quote(self._commit)}"
        return web_client(url, self._headers())

    def _headers(self) -> dict[str, str]:
        from huggingface_hub import get_token

        token = get_token()
        return {"authorization": f"Bearer {token}"} if token else {}

    @contextlib.contextmanager
    def _hub_api(self) -> Iterator[Any]:
        import huggingface_hub as hub

        try:
            yield hub.HfApi(hub.constants.ENDPOINT)
        except Exception as error:  # its HTTP library, and so these types, change by release
            answer: Any = getattr(error, "response", None)
            if getattr(answer, "status_code", None) in BUSY_STATUSES:
                raise Busy(answer.status_code, answer.headers) from None
            raise StorageError(
                f"Cannot open {self.name} ({type(error).__name__}). Check the name and the "
                "network; a private or gated dataset needs `hf auth login`."
            ) from None


def open_store(url: str) -> tuple[Store, str]:
    """The store that a URL is in, and the path inside it."""
    parts, scheme = urlsplit(url), url.partition(":")[0].lower()
    if scheme in ("http", "https"):
        top = f"{scheme}://{parts.netloc}" + (f"?{parts.query}" if parts.query else "")
        return WebServer(top), unquote(parts.path).strip("/")
    if scheme in ("s3", "s3a", "gs", "az", "abfs", "abfss"):
        bucket, _, path = url.partition("://")[2].partition("/")
        if ":" in bucket or re.search(r"\?[\w-]+=", url):
            raise DatasetError(
                "Keep keys out of the URL, and give them as the store's own tools take them."
            )
        return Store(f"{scheme}://{bucket}"), path.strip("/")
    found = re.fullmatch(r"(hf://datasets/[^/]+/[^/@]+(?:@refs/convert/parquet|@[^/]+)?)(.*)", url)
    if not found:
        raise DatasetError(
            f"Headrace cannot open {without_secrets(url)}. It reads s3://, gs://, az://, "
            "http(s):// and hf://datasets/OWNER/NAME URLs."
        )
    return HubDataset(found[1]), found[2].strip("/")


def manifest_of(store: Store, path: str) -> tuple[Listing, Any]:
    """The files that `pack` has listed in a folder, which then needs no listing by the store; and
    the bytes of that list."""
    try:
        data, found = store.get(f"{path}/{MANIFEST}".lstrip("/"))
        names = json.loads(bytes(data))["files"]
        return {**{name: None for name in names if "/" not in name}, MANIFEST: found}, data
    except (FileNotFoundError, AccessDenied, ValueError, KeyError, TypeError):
        return {}, b""
