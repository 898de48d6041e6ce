"""Locates and provisions the home: the folder that holds a user's identities, history and recordings.

The authority's module is imported only where it is needed, so that most commands never load cryptography.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gpushim.messages import DEFAULT_DRIVER
from gpuspec.skus import DEFAULT_SKU, SKUS
from grt.errors import InputError, as_user_errors
from grt.files import read_file, whole_file
from grt_trust import identity_store
from grt_trust.boot import identity_files

MAX_HISTORY_SIZE = 4 << 20


@dataclass(frozen=True)
class Home:
    """A home folder, which need not exist until it is first used."""

    folder: Path

    @classmethod
    def of(cls, home: "Home | str | os.PathLike[str] | None") -> "Home":
        """Returns the home that a caller has named, or by default the one that `locate` finds."""
        if home is None:
            return cls.locate()
        return home if isinstance(home, Home) else cls(Path(home).absolute())

    @classmethod
    def locate(cls) -> "Home":
        """Returns the home at $GRT_HOME, or else in the user's data folder. Nothing is created yet."""
        if chosen := os.environ.get("GRT_HOME"):
            try:
                return cls(Path(chosen).expanduser().absolute())
            except (RuntimeError, OSError) as error:
                raise InputError(f"cannot resolve GRT_HOME={chosen!r}; set it to an absolute path") from error
        import platformdirs

        return cls(platformdirs.user_data_path("grt"))

    def ensure(
        self,
        sku: str | None = None,
        production: bool = False,
        maker: Path | None = None,
        recorder: bool = True,
    ) -> bool:
        """Provisions the home on first use, checks it, and returns whether this call provisioned it.

        An identity is never replaced. `maker` is the home of an authority that is to certify this one;
        without it, the home gets its own, which is a development authority unless `production` is set.
        `recorder` says whether the home gets a recorder's key beside the device's.
        """
        _require_known(sku)
        provisioned = False
        with self.reporting():
            if not identity_store.is_provisioned(self.folder):
                provisioned = self._provision(sku or DEFAULT_SKU, production, maker, recorder)
            identity_store.check_version(self.folder)
            for name in (
                identity_files.OWN_ROOT,
                identity_files.DEVICE_CERTIFICATE,
                identity_files.FUSED_SECRET,
            ):
                if not (self.folder / name).is_file():
                    raise identity_files.damaged(self.folder, f"{name} is missing")
        self._require_sku(sku)
        return provisioned

    def prepare_request(self, sku: str | None, recorder: bool) -> bool:
        """Gives a new home only its secrets, for an authority to certify. Returns whether it was new."""
        from grt_trust.attestation import enrolment

        _require_known(sku)
        with self.reporting():
            is_new = enrolment.prepare(self.folder, sku or DEFAULT_SKU, recorder)
            identity_store.check_version(self.folder, may_await_certificate=True)
        self._require_sku(sku)
        return is_new

    def _provision(self, sku: str, production: bool, maker: Path | None, recorder: bool) -> bool:
        from grt import engine_build
        from grt_trust.attestation import authority

        if not maker:
            # A development authority in the home endorses each engine when it is first used.
            engines = engine_build.measurements() if production else ()
            return authority.provision(self.folder, sku, production, None, engines, recorder)
        signer = authority.load_authority(maker)
        builds = authority.installed_measurements(engine_build.measurements())
        with suppress(OSError):  # Its home may be read-only.
            authority.endorse_what_is_missing(maker, builds)
        files = authority.files_for_new_home(maker, builds)
        return authority.provision(self.folder, sku, maker=signer, with_recorder=recorder, makers_files=files)

    def _require_sku(self, sku: str | None) -> None:
        with self.reporting():
            fused_sku = identity_store.read_sku(self.folder)
        if fused_sku not in SKUS:
            raise InputError(
                f"the device in {self.folder} has a GPU that this release does not know, {fused_sku}; "
                "upgrade grt, or set GRT_HOME to a new folder"
            )
        if sku not in (None, fused_sku):
            raise InputError(
                f"the device in {self.folder} is a {fused_sku} and cannot become a {sku}; "
                "set GRT_HOME to a new folder for another device"
            )

    @property
    def sku(self) -> str:
        """The name of the device's GPU model."""
        self.ensure()
        with self.reporting():
            return identity_store.read_sku(self.folder)

    @property
    def device(self) -> str:
        """The device's id."""
        from cryptography import x509

        from grt_trust.boot.certificates import UNUSABLE, subject_id

        self.ensure()
        name = identity_files.DEVICE_CERTIFICATE
        with self.reporting():
            pem = identity_files.read(self.folder, name)
            try:
                return subject_id(x509.load_pem_x509_certificate(pem))
            except UNUSABLE as error:
                raise identity_files.damaged(self.folder, f"{name} holds no certificate") from error

    @property
    def recordings(self) -> Path:
        """The folder of cached recordings, created if need be."""
        self.ensure()
        folder = self.folder / "recordings"
        with self.reporting():
            folder.mkdir(exist_ok=True)
        return folder

    def read_history(self, driver: str = DEFAULT_DRIVER) -> bytes:
        """Returns what earlier recordings taught the predictor. It is only a hint, so a failure gives b""."""
        try:
            return read_file(self._history_file(driver), MAX_HISTORY_SIZE, "history")
        except InputError:
            return b""

    def write_history(self, data: bytes, driver: str = DEFAULT_DRIVER) -> None:
        """Stores the history if it can, and otherwise keeps the old one, since a loss only costs time."""
        if len(data) <= MAX_HISTORY_SIZE:
            with suppress(InputError), whole_file(self._history_file(driver)) as file:
                file.write(data)

    def drivers_with_history(self) -> list[str]:
        """Returns the names of the drivers that have a history file."""
        with self.reporting():
            others = sorted(path.name.removeprefix("history-") for path in self.folder.glob("history-*"))
            return [name for name in (DEFAULT_DRIVER, *others) if self._history_file(name).is_file()]

    def _history_file(self, driver: str) -> Path:
        """Returns the driver's own history file, since a recorder replaces another driver's history."""
        return self.folder / ("history" if driver == DEFAULT_DRIVER else f"history-{driver}")

    def endorse_if_development(self, measurement: str) -> None:
        """Endorses this code, if the home holds a development authority that has not yet done so.

        A failure to store the endorsement is ignored: replays still work, and recorders say what is missing.
        """
        if not (self.folder / identity_store.update_certificate(measurement)).exists():
            from grt_trust.attestation.authority import endorse_if_development

            with self.reporting(), suppress(OSError):
                endorse_if_development(self.folder, measurement)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Turns grt_trust's errors and OSError, within the block, into grt's errors for users."""
        try:
            with as_user_errors():
                yield
        except OSError as error:
            cause = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(
                f"cannot use {self.folder} as grt's home: {cause}; set GRT_HOME to a writable folder"
            ) from error


def _require_known(sku: str | None) -> None:
    if sku is not None and sku not in SKUS:
        raise InputError(f"there is no SKU {sku!r}; choose one of {', '.join(SKUS)}")
