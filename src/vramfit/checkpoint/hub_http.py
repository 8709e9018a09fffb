"""Bounded requests to the Hub, over huggingface_hub's own session."""

import time
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from huggingface_hub import constants, get_session, get_token
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from vramfit import __version__
from vramfit.errors import HubUnreachable, ModelError
from vramfit.units import MIB

ATTEMPTS = 4
FIRST_PAUSE_S = 0.25
MAX_PAUSE_S = 5.0
MAX_RATE_LIMIT_PAUSE_S = 60.0
MAX_SILENCE_S = 10.0
SLOWEST_BYTES_PER_S = 50_000


class _Retry(Exception):
    """huggingface_hub's own back-off sleeps for as long as a server asks, closes the session under
    the other threads, and does not retry a body that was cut."""

    def __init__(self, cause: str, pause_s: float = 0.0) -> None:
        super().__init__(cause)
        self.pause_s = pause_s


def _retry(status: int, headers: Mapping[str, str]) -> _Retry:
    asked = headers.get("retry-after", "")
    pause_s = float(asked[:9]) if asked.isdecimal() else 0.0
    if status != 429:
        return _Retry(f"it answers {status}", min(pause_s, MAX_PAUSE_S))
    if limit := parse_ratelimit_headers(headers):
        pause_s = max(pause_s, limit.reset_in_seconds)
    wait = f" for the next {pause_s:.0f} s" if pause_s else ""
    return _Retry(f"its rate limit is reached (429){wait}", pause_s)


def _session() -> Any:
    try:
        return get_session()
    except OSError as error:  # ssl.SSLError too
        raise ModelError(
            f"Cannot load the TLS certificates: {error.strerror}.",
            "Check SSL_CERT_FILE and SSL_CERT_DIR.",
        ) from None
    except ImportError:
        raise ModelError(
            "The proxy is a SOCKS proxy, which needs the socksio package.",
            "Run `pip install socksio`, or unset ALL_PROXY and HTTPS_PROXY.",
        ) from None
    except Exception as error:  # not its text, which quotes the proxy's URL and password
        raise ModelError(
            f"The proxy settings cannot be used ({type(error).__name__}).",
            "Check HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY.",
        ) from None


def _refusal(status: int, headers: Mapping[str, str], what: str, has_token: bool) -> ModelError:
    code = headers.get("x-error-code", "")
    log_in = (
        "Check that your token may read it."
        if has_token
        else "Set HF_TOKEN, or run `hf auth login`."
    )
    if code == "GatedRepo":
        return ModelError(f"{what} is gated.", f"Accept its terms on the Hub. {log_in}")
    if code == "RevisionNotFound":
        return ModelError(f"The revision of {what} was not found.", "Check --revision.")
    if status == 403:
        return ModelError(f"The Hub denies access to {what} (403): it is gated or private.", log_in)
    if status in (401, 404):
        return ModelError(
            f"{what} was not found on the Hub ({status}), or is private.",
            f"Check the name and the revision. If it is private: {log_in}",
        )
    return ModelError(f"The Hub answered {status} for {what}.")


class Connection:
    """The session drops the token when a redirect leaves the endpoint's origin."""

    def __init__(self, token: str | None, patient: bool = True) -> None:
        self._attempts = ATTEMPTS if patient else 1
        self.endpoint = constants.ENDPOINT.rstrip("/")
        self._session = _session()
        # httpx under huggingface_hub 1.x, and its fork under 2.x.
        client = next(c for c in type(self._session).__mro__ if c.__module__.startswith("httpx"))
        self._httpx: Any = import_module(client.__module__.partition(".")[0])
        # Not build_hf_headers, whose user agent costs a request of its own.
        self._headers = {"user-agent": f"vramfit/{__version__}"}
        if token := token or (None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()):
            if not (token.isascii() and token.isprintable()):
                raise ModelError(
                    "The Hub token has characters that no token has.", "Check HF_TOKEN."
                )
            self._headers["authorization"] = f"Bearer {token}"
        self._silence_s = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_SILENCE_S)

    def _once(
        self, path: str, what: str, limit: int, start: int | None, whole_limit: int
    ) -> tuple[bytes, int]:
        headers = dict(self._headers)
        if start is not None:
            headers |= {
                "Range": f"bytes={start}-{start + limit - 1}",
                "Accept-Encoding": "identity",
            }
        began = time.monotonic()
        with self._session.stream(
            "GET",
            self.endpoint + path,
            headers=headers,
            timeout=self._silence_s,
            follow_redirects=True,
        ) as response:
            status = response.status_code
            if status == 429 or status >= 500:
                raise _retry(status, response.headers)
            if status not in (200, 206):
                raise _refusal(status, response.headers, what, "authorization" in self._headers)
            size = response.headers.get("content-range", "").rpartition("/")[2]
            if status == 200 and whole_limit:
                limit = whole_limit
            elif start is not None and not (status == 206 and size.isdecimal()):
                raise ModelError(
                    f"The server ignores range requests, so the header of {what} cannot be read "
                    "without downloading the weights.",
                    "Use another HF_ENDPOINT, or a local folder.",
                )
            body = bytearray()
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > limit:
                    raise ModelError(f"{what} is larger than the limit of {limit / MIB:.3g} MiB.")
                if time.monotonic() - began > 2 * self._silence_s + len(body) / SLOWEST_BYTES_PER_S:
                    raise self._httpx.ReadTimeout("too slow")
            return body, int(size) if size.isdecimal() else len(body)  # type: ignore[return-value]

    def get(
        self, path: str, what: str, limit: int, start: int | None = None, whole_limit: int = 0
    ) -> tuple[bytes, int]:
        """Up to `limit` bytes, from `start` if given, and the size of the whole file.

        With a `whole_limit`, the server may ignore the range.
        """
        stalls = 0
        for attempt in range(self._attempts):
            pause_s = FIRST_PAUSE_S * 2**attempt
            try:
                return self._once(path, what, limit, start, whole_limit)
            except _Retry as retry:
                cause, pause_s = str(retry), max(pause_s, retry.pause_s)
            except self._httpx.TimeoutException:
                cause, stalls = "the connection stalled and timed out", stalls + 1
            except (self._httpx.HTTPError, self._httpx.InvalidURL) as error:
                # Not the error's text: for a malformed header it quotes the token.
                cause = f"the connection failed or was cut ({type(error).__name__})"
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    cause = "its TLS certificate is not trusted (see SSL_CERT_FILE)"
            if stalls == 2 or attempt == self._attempts - 1 or pause_s > MAX_RATE_LIMIT_PAUSE_S:
                break
            time.sleep(pause_s)
        raise HubUnreachable(
            f"Cannot read {what} from the Hub: {cause}.",
            "Try again later, check HF_ENDPOINT, or use a local folder or a snapshot.",
        )
