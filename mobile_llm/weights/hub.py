"""Hugging Face's API: listing a repository, and downloading from it over a poor connection."""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote, urlsplit

import requests
from requests.utils import get_environ_proxies, select_proxy

from mobile_llm.errors import MobileLLMError

CHUNK = 1 << 17
MAX_PAGES = 100  # of up to 1,000 files each
LISTING_PAUSES = (0.2, 1)  # seconds between tries; few, so that being offline is reported at once
DOWNLOAD_PAUSES = (0.2, 1, 2, 4, 8, 15, 30)  # they start again whenever the download has got further
LONGEST_RATE_LIMIT = 30  # seconds that are waited out rather than reported
PROXY_VARIABLES = "HTTPS_PROXY or ALL_PROXY"


@dataclass(frozen=True)
class RemoteFile:
    path: str
    size: int
    digest: str  # SHA-256 for a large file, Git's SHA-1 for a small one; "" if a gated repository hides it

    def new_hash(self) -> "hashlib._Hash":
        return hashlib.sha256() if len(self.digest) == 64 else hashlib.sha1(b"blob %d\0" % self.size)


class _Passing(MobileLLMError):
    """A failure that another try may not meet."""

    def __init__(self, message: str, wait: float = 0) -> None:
        super().__init__(message)
        self.wait = wait

    def pause(self, pauses: Iterator[float]) -> None:
        """Sleep until the next try, or give up."""
        pause = next(pauses, None)
        if pause is None or self.wait > LONGEST_RATE_LIMIT:
            raise MobileLLMError(str(self)) from None
        time.sleep(max(pause, self.wait))


class Repository(contextlib.AbstractContextManager["Repository"]):
    """`source` is "owner/repo", or "owner/repo@revision" with the revision as in a URL."""

    def __init__(self, source: str) -> None:
        self.name, _, revision = source.partition("@")
        self._revision = revision or "main"
        self._endpoint = (os.environ.get("HF_ENDPOINT", "").strip() or "https://huggingface.co").rstrip("/")
        if not (address := re.fullmatch(r"https?://(?:[^/]*@)?([^/@\s]+)\S*", self._endpoint)):
            raise MobileLLMError("HF_ENDPOINT is not an http:// or https:// address. Correct it, or unset it.")
        self._host = address[1]
        self._token, self._token_source = _token()
        timeout = os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT", "")
        self._timeout = int(timeout) if re.fullmatch(r"[1-9]\d{0,5}", timeout) else 30
        self._session = requests.Session()
        self._session.headers["User-Agent"] = "mobile-llm"
        self._session.auth = self._authorize

    def __exit__(self, *_: object) -> None:
        self._session.close()

    def files(self) -> dict[str, RemoteFile]:
        files: dict[str, RemoteFile] = {}
        query = "recursive=true"
        for _ in range(MAX_PAGES):
            page = self._page(f"{self._endpoint}/api/models/{self.name}/tree/{self._revision}?{query}")
            try:
                files |= {item["path"]: _remote_file(item) for item in page.json() if item["type"] == "file"}
                if "next" not in page.links:
                    return files
                # Only the link's query is followed: its host must not get the token, and mirrors pass on the hub's.
                query = urlsplit(page.links["next"]["url"]).query
            except (ValueError, KeyError, TypeError, RecursionError):
                raise MobileLLMError(
                    f"{self._host} did not answer with a list of files. Check HF_ENDPOINT, or sign in to this network."
                ) from None
        raise MobileLLMError(f"{self.name} lists more than {MAX_PAGES} pages of files. Download the file by hand.")

    def download(self, file: RemoteFile, path: Path, report: Callable[[int], None]) -> None:
        """Complete and verify whatever is at `path`, reporting how many bytes it has."""
        if not file.digest:
            raise self._gated()
        with path.open("a+b") as output:
            output.seek(0)
            hash = hashlib.file_digest(output, file.new_hash)
            furthest, pauses = output.tell(), iter(DOWNLOAD_PAUSES)
            while output.tell() < file.size:
                report(output.tell())
                try:
                    with self._get_from(file, output.tell()) as response:
                        if response.status_code != 206:  # the server ignores ranges
                            output.truncate(output.seek(0))
                            hash = file.new_hash()
                        self._receive(response, output, hash, file.size, report)
                except _Passing as failure:
                    if output.tell() > furthest:
                        furthest, pauses = output.tell(), iter(DOWNLOAD_PAUSES)
                    failure.pause(pauses)
            os.fsync(output.fileno())
        if hash.hexdigest() != file.digest:
            path.unlink()
            raise MobileLLMError(f"{file.path[:100]!r} arrived damaged (its hash is wrong) and was deleted. Try again.")

    def _receive(
        self, body: requests.Response, output: BinaryIO, hash: "hashlib._Hash", size: int, report: Callable[[int], None]
    ) -> None:
        for chunk in body.iter_content(CHUNK):
            wanted = chunk[: size - output.tell()]
            output.write(wanted)
            output.flush()  # whoever hears of progress may read the file
            hash.update(wanted)
            report(output.tell())
            if len(wanted) < len(chunk):
                break
        if output.tell() < size:
            raise _Passing(f"{self._host} keeps ending the download early. Try again: it resumes where it stopped.")

    @contextlib.contextmanager
    def _get_from(self, file: RemoteFile, start: int) -> Iterator[requests.Response]:
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
        url = f"{self._endpoint}/{self.name}/resolve/{self._revision}/{quote(file.path)}"
        with self._get(url, headers, download=True) as response:
            given = response.headers.get("Content-Range", "")
            if response.status_code == 206 and not given.startswith(f"bytes {start}-"):
                raise _Passing(f"{self._host} keeps sending the wrong part of the file. Try again later.")
            yield response

    def _page(self, url: str) -> requests.Response:
        pauses = iter(LISTING_PAUSES)
        while True:
            try:
                with self._get(url, {}, download=False) as response:
                    return response
            except _Passing as failure:
                failure.pause(pauses)

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        # Called for the first request only. On a redirect to another host, port or scheme, requests drops the header.
        if self._token:
            request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    @contextlib.contextmanager
    def _get(self, url: str, headers: dict[str, str], download: bool) -> Iterator[requests.Response]:
        """The text of requests' errors is never shown, since a redirect's address holds a signature."""
        try:
            with self._session.get(url, headers=headers, stream=download, timeout=(10, self._timeout)) as response:
                if response.status_code not in (200, 206):
                    raise self._refusal(response, download)
                yield response
        except requests.exceptions.SSLError:
            raise _Passing(f"No secure connection to {self._host}. Check the date and this network.") from None
        except requests.TooManyRedirects:
            raise self._nowhere() from None
        except ValueError:  # requests cannot use an address: the proxy's, or one that it was led to
            if not self._has_proxy():
                raise self._nowhere() from None
            raise MobileLLMError(
                f"The proxy for {self._host} is not usable, or leads to no usable address. "
                f"Check {PROXY_VARIABLES}: write http://HOST:PORT or socks5h://HOST:PORT."
            ) from None
        except requests.RequestException:
            check = f"the connection and the proxy in {PROXY_VARIABLES}," if self._has_proxy() else "the connection"
            raise _Passing(f"Cannot reach {self._host}. Check {check} and try again: downloads resume.") from None

    def _has_proxy(self) -> bool:
        return bool(select_proxy(self._endpoint, get_environ_proxies(self._endpoint)))

    def _nowhere(self) -> MobileLLMError:
        return MobileLLMError(f"{self._host} leads to no usable address. Check HF_ENDPOINT.")

    def _refusal(self, response: requests.Response, download: bool) -> MobileLLMError:
        status = response.status_code
        if status == 429:
            # Retry-After: 42, or RateLimit: "api";r=0;t=42
            hints = f"t={response.headers.get('Retry-After')} {response.headers.get('RateLimit')}"
            wait = int(hint[1]) if (hint := re.search(r"\bt=(\d{1,9})", hints)) else 0
            when = f"in {wait} seconds" if wait else "in a few minutes"
            step = "." if self._token else ", or set HF_TOKEN for a higher limit."
            return _Passing(f"{self._host} is limiting the rate of requests. Try again {when}{step}", wait)
        if status >= 500 or status == 408:
            return _Passing(f"{self._host} is failing (HTTP {status}). Try again later.")
        code = response.headers.get("X-Error-Code")
        if code == "GatedRepo":
            return self._gated()
        if code == "RevisionNotFound":
            return MobileLLMError(f"{self.name} has no branch or commit {self._revision}. Check the link.")
        if download and status in (401, 403, 404) and not code:
            # The file was just listed. Signed addresses expire, and each try asks the hub for a new one.
            return _Passing(
                f"The download host refuses {self.name} (HTTP {status}). "
                "Try again later, or on another network: it resumes where it stopped."
            )
        if status in (401, 403, 404):  # without a token, the hub gives 401 for a repository that does not exist
            step = "set HF_TOKEN if it is private"
            if self._token:
                step = f"that {self._token_source} is valid and may read it"
            return MobileLLMError(
                f"{self.name} was not found on {self._host}, or is private (HTTP {status}). Check the name, and {step}."
            )
        return MobileLLMError(f"{self._host} refused the request for {self.name} (HTTP {status}). Try again later.")

    def _gated(self) -> MobileLLMError:
        return MobileLLMError(
            f"{self.name} is gated. Accept its terms at https://huggingface.co/{self.name}, "
            "and set HF_TOKEN to a token of that account."
        )


def _token() -> tuple[str, str]:
    """The token, and what to call it. It is looked for where Hugging Face's own tools look."""
    for source in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        if token := os.environ.get(source, "").strip():
            break
    else:
        cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        path = os.environ.get("HF_TOKEN_PATH") or f"{os.environ.get('HF_HOME') or f'{cache}/huggingface'}/token"
        source = f"the token of `hf auth login` ({path})"
        if os.environ.get("HF_HUB_DISABLE_IMPLICIT_TOKEN", "").upper() not in ("1", "ON", "YES", "TRUE"):
            with contextlib.suppress(OSError):
                token = Path(os.path.expanduser(path)).read_text("utf-8-sig", "replace").strip()
    if not re.fullmatch(r"[!-~]*", token):
        cause = f"{source[0].upper()}{source[1:]} holds spaces or other characters that no token has"
        raise MobileLLMError(f"{cause}. Set it again.")
    return token, source


def _remote_file(item: dict[str, Any]) -> RemoteFile:
    path, size, digest = item["path"], item["size"], (item.get("lfs") or item)["oid"]
    if not isinstance(path, str) or ".." in path.split("/") or type(size) is not int or not 0 <= size < 1 << 50:
        raise ValueError("not a file's entry")
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}|\*+", digest):
        raise ValueError("not a hash")
    return RemoteFile(path, size, digest.strip("*"))
