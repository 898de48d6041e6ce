"""Finds a model's files in a folder, or downloads them from the Hugging Face hub.

An optional file can change a model's results, so a file that could not be fetched is never silently treated
as absent.
"""

import contextlib
import errno
import logging
from collections.abc import Callable
from http import HTTPStatus
from importlib.util import find_spec
from pathlib import Path

from grt.errors import InputError
from grt_trust.os.process_limits import explain_shortage, file_size_limit

MISSING_EXTRA = "language models need grt's extra `language`; install grt[language]"

Find = Callable[[str], Path | None]  # from a file's name to its path, if the model has such a file

# The HTTP client varies with the release of huggingface_hub, so its errors are known by their names.
_NO_CONNECTION = {"OfflineModeIsEnabled", "ConnectError", "ConnectTimeout", "NewConnectionError"}
_NETWORK_ADVICE = "check the name, the network, HF_ENDPOINT and HF_HUB_OFFLINE"
_ACCESS_ADVICE = "if the model is gated or private, get access to it and set HF_TOKEN to your token"

_log = logging.getLogger(__name__)


class _DownloadError(InputError):
    """The hub did not deliver a file, and the message says why."""


def fetch(source: str, gather: Callable[[Find], object]) -> Path:
    """Returns a folder with the files that `gather` asks for, which it may choose by reading earlier ones.

    `source` is a folder or a model's name on the hub. `gather` raises an error if a required file is missing.
    """
    folder = Path(source)
    if folder.is_dir():
        return folder
    if not find_spec("huggingface_hub"):
        raise InputError(MISSING_EXTRA)
    repository = _Repository(source)
    try:
        gather(repository.find)
    except (_DownloadError, MemoryError):
        raise
    except Exception as error:
        repository.blame_unfetched_files(error)
        raise
    return repository.finish()


class _Repository:
    """One commit of a model on the hub. Files are requested by name, since a mirror may have no listing."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._offline: bool | None = None  # decided by the first request
        self._folder: Path | None = None  # in the hub's cache, where it is named after the commit
        self._found: list[str] = []
        self._not_found: list[str] = []  # those for which the hub answered 404
        self._unfetched: list[str] = []  # those that may exist: the hub answered 403, or was not asked

    def find(self, file: str) -> Path | None:
        """Returns the path of a file in the cache, downloading it if necessary, or None if there is none."""
        if self._offline is None:
            self._offline = _is_failure_to_connect(self._probe(file))
        path = self._download(file)
        if path:
            self._found.append(file)
            self._folder = self._folder or path.parents[file.count("/")]
        return path

    def blame_unfetched_files(self, error: Exception) -> None:
        """Raises an error that adds to `error` which files could not be fetched, if there are any."""
        if not self._folder:
            self._raise_if_inaccessible()
        elif files := ", ".join(self._uncertain_files()):
            if self._offline:
                cause = f"the hub cannot be reached and its cache lacks {files}; {_NETWORK_ADVICE}"
            else:
                cause = f"the hub answered 403 for {files}; {_ACCESS_ADVICE}"
            raise InputError(f"{error}. The cause may be that {cause}") from None

    def finish(self) -> Path:
        """Returns the folder with the files, and warns of each file whose absence is only assumed."""
        if not self._folder:
            self._raise_if_inaccessible()
            raise InputError(f"{self._name!r} is neither a folder nor a model on the hub; check the name")
        for file in self._not_found:
            marker = _absence_marker(self._folder, file)
            with contextlib.suppress(OSError):  # A read-only cache costs only a warning when offline.
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
        if files := ", ".join(self._uncertain_files()):
            if self._offline:
                reason = "the hub cannot be reached; run this once online to be sure"
            elif self._probe(self._found[0]):
                # The hub refuses even a file that exists, so its 403 says nothing about the others.
                raise self._forbidden()
            else:
                reason = "the hub answered 403, as some mirrors do for a missing file"
            _log.warning("grt: warning: assuming that %s has no %s, since %s", self._name, files, reason)
        return self._folder

    @property
    def _commit(self) -> str | None:
        return self._folder.name if self._folder else None

    def _probe(self, file: str) -> Exception | None:
        """Asks the hub about a file, and returns the error, which a download would hide behind its cache."""
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

        try:
            url = hf_hub_url(self._name, file, revision=self._commit)
            get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:
            return error
        return None

    def _download(self, file: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            if self._hub_recorded_absence(file):
                return None
            return Path(
                hf_hub_download(self._name, file, revision=self._commit, local_files_only=bool(self._offline))
            )
        except errors.GatedRepoError:
            raise _DownloadError(
                f"{self._name} is gated; accept its terms on the hub, and set HF_TOKEN to your token"
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise _DownloadError(
                f"{self._name!r} is neither a folder nor a model on the hub; "
                "check the name, and set HF_TOKEN if the model is private"
            ) from None
        except errors.LocalEntryNotFoundError as error:
            # The library raises this for every failed request, and for a mirror's 404, which lacks a header.
            cause = error.__cause__ or error
            if self._offline or _status_of(cause) == HTTPStatus.FORBIDDEN:
                self._unfetched.append(file)
            elif _status_of(cause) == HTTPStatus.NOT_FOUND:
                self._not_found.append(file)
            else:
                raise self._failure(file, cause) from None
        except errors.EntryNotFoundError:
            self._not_found.append(file)
        except Exception as error:  # The library lets the errors of its HTTP client through.
            raise self._failure(file, error) from None
        return None

    def _hub_recorded_absence(self, file: str) -> bool:
        """Returns whether the cache holds the hub's own statement that this commit lacks the file."""
        from huggingface_hub import try_to_load_from_cache

        if not self._commit:
            return False
        entry = try_to_load_from_cache(self._name, file, revision=self._commit)
        return not isinstance(entry, str | None)

    def _uncertain_files(self) -> list[str]:
        """Returns the files that could not be fetched, except those that an earlier run found absent."""
        assert self._folder
        return [
            file
            for file in self._unfetched
            if not (self._hub_recorded_absence(file) or _absence_marker(self._folder, file).exists())
        ]

    def _raise_if_inaccessible(self) -> None:
        """Explains why no file was found, if the hub could not be asked or refused to answer."""
        if self._offline:
            raise InputError(
                f"{self._name!r} is not a folder, the hub cannot be reached, and its cache lacks the model; "
                f"{_NETWORK_ADVICE}"
            ) from None
        if self._unfetched:
            raise self._forbidden() from None

    def _forbidden(self) -> InputError:
        return InputError(
            f"the hub refuses access to {self._name} (status 403); check the name, and {_ACCESS_ADVICE}"
        )

    def _failure(self, file: str, error: BaseException) -> _DownloadError:
        failed = f"cannot download {file} of {self._name}"
        # The Xet downloader gives the system's error number only in its message.
        if getattr(error, "errno", None) == errno.EFBIG or f"(os error {errno.EFBIG})" in str(error):
            return _DownloadError(f"{failed}: it is larger than {file_size_limit()}; raise the limit")
        if shortage := explain_shortage(error):
            return _DownloadError(f"{failed}: {shortage}")
        if status := _status_of(error):
            cause = f"the hub answered with status {status}"
        else:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return _DownloadError(f"{failed} ({cause}); check the network and the free disk space, and try again")


def _absence_marker(snapshot: Path, file: str) -> Path:
    """Returns the path of the empty file that records a 404.

    A mirror may get the file later, so this record is trusted only when the hub cannot be asked. It is kept
    apart from the library's own records, which are trusted always.
    """
    return snapshot.parents[1] / ".grt_absent" / snapshot.name / file


def _status_of(error: BaseException) -> int | None:
    """Returns the HTTP status that caused an error, or None if no response arrived."""
    response = getattr(error, "response", None)
    return None if response is None else int(response.status_code)


def _is_failure_to_connect(error: BaseException | None) -> bool:
    while error is not None:
        if any(kind.__name__ in _NO_CONNECTION for kind in type(error).__mro__):
            return True
        error = error.__cause__ or error.__context__
    return False
