"""Names the platforms on which the TEE can run."""

from typing import Literal, get_args

from grt.errors import InputError
from grt.tee import environment
from grt.tee.launch import PROCESS_TEE

Platform = Literal["process", "optee"]
PLATFORMS: tuple[Platform, ...] = get_args(Platform)
DEFAULT_PLATFORM: Platform = "process"


def choose_platform(name: str) -> Platform:
    """Returns the platform that a user has named."""
    for platform in PLATFORMS:
        if platform == str(name).strip().lower():
            return platform
    raise InputError(f"there is no platform {name!r}; choose {' or '.join(PLATFORMS)}")


def require_process(name: str, task: str) -> None:
    """Refuses another platform than `process` for a task that only that one can do."""
    if (platform := choose_platform(name)) != "process":
        raise InputError(
            f"the platform {platform} cannot {task} yet; use the platform process, which is the default"
        )


def require_usable(platform: Platform, engine: str) -> tuple[str, ...]:
    """Refuses a platform that cannot start here. Returns its TEE's module and its arguments."""
    if platform == "process":
        return PROCESS_TEE
    from grt.optee.build import find

    if engine == "cuda":  # It would not notice the emulated CPU's writes to the memory that it mirrors.
        require_process(platform, "use the cuda engine")
    environment.optee_timeout()
    return ("grt.optee", *map(str, find()))
