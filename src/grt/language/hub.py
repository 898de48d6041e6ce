"""A model's files, from a folder or from the Hugging Face hub."""

from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

from grt.errors import InputError

EXTRA = "language models need grt's extra `language`; install it"

Find = Callable[[str], Path | None]  # from a file's name to its path, if the model has such a file


def fetch(source: str, gather: Callable[[Find], object]) -> Path:
    """Returns a folder with the files that `gather` asks for, which it may choose by reading earlier ones.

    It should ask for optional files before a required one. Then a cache that holds the required file
    also holds all the optional ones that exist, and can be trusted when the hub is out of reach.
    """
    if (folder := Path(source)).is_dir():
        return folder
    repository = _Repository(source)
    try:
        gather(repository.find)
    except Exception:
        repository.check_reached()
        raise
    if not repository.folder:
        repository.check_reached()
        raise InputError(f"{source!r} is neither a folder nor a model on the hub; check the name")
    return repository.folder


class _Repository:
    """Files are asked for by name, since a mirror may have no listing. All come from one commit."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._out_of_reach = False
        self.folder: Path | None = None  # in the hub's cache, where it is named after the commit

    def find(self, name: str) -> Path | None:
        try:
            from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache
        except ImportError:
            raise InputError(EXTRA) from None
        commit = self.folder.name if self.folder else None
        try:
            if commit and (known := try_to_load_from_cache(self._name, name, revision=commit)):
                # The cache also remembers which files a commit lacks.
                return Path(known) if isinstance(known, str) else None
            path = Path(
                hf_hub_download(self._name, name, revision=commit, local_files_only=self._out_of_reach)
            )
        except errors.GatedRepoError:
            raise InputError(
                f"{self._name} is gated; accept its terms on the hub, and set HF_TOKEN to your token"
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise InputError(
                f"{self._name!r} is neither a folder nor a model on the hub; "
                "check the name, and set HF_TOKEN if the model is private"
            ) from None
        except errors.LocalEntryNotFoundError as error:
            # A mirror's 404 lacks the header by which the library knows that a file does not exist.
            response = getattr(error.__cause__, "response", None)
            if response is None:
                self._out_of_reach = True
            elif response.status_code != HTTPStatus.NOT_FOUND:
                raise self._failure(name, f"the hub answered with status {response.status_code}") from None
            return None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # the library lets through those of its HTTP client, which varies
            raise self._failure(name, str(error).strip().partition("\n")[0] or type(error).__name__) from None
        self.folder = self.folder or path.parents[name.count("/")]
        return path

    def check_reached(self) -> None:
        """Explains a missing file, if the reason is that the hub could not be asked."""
        if self._out_of_reach:
            raise InputError(
                f"{self._name!r} is not a folder, the hub cannot be reached, and its cache lacks the model; "
                "check the name, the network, HF_ENDPOINT and HF_HUB_OFFLINE"
            ) from None

    def _failure(self, name: str, cause: str) -> InputError:
        return InputError(
            f"cannot download {name} of {self._name} ({cause}); "
            "check the name, the network and the free disk space, and try again"
        )
