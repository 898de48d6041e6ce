"""Reads the environment variables that configure a TEE and its simulated GPU."""

import os
import re

from grt.errors import InputError
from simgpu.clock import CLOCKS, Timing
from simgpu.fault_injection import InjectedFault
from simgpu.settings import MAX_MEMORY_MIB


def debug() -> bool:
    """Returns whether $GRT_TEE_DEBUG asks for an unconfined TEE, to which a debugger can attach."""
    return os.environ.get("GRT_TEE_DEBUG", "").strip().lower() not in ("", "0", "false", "no", "off")


def secure_memory_mib() -> int | None:
    """Returns the size that $GRT_SECURE_MEMORY gives, or None if it is unset. A bare number means MiB."""
    text = os.environ.get("GRT_SECURE_MEMORY", "").strip()
    if not text:
        return None
    if match := re.fullmatch(r"(\d{1,9}) *(?:([MG])(?:iB)?)?", text, re.ASCII | re.IGNORECASE):
        mib = int(match[1]) * (1024 if match[2] in ("G", "g") else 1)
        if 1 <= mib <= MAX_MEMORY_MIB:
            return mib
    raise InputError(
        f"GRT_SECURE_MEMORY must be a size from 1MiB to {MAX_MEMORY_MIB >> 10}GiB, such as 512MiB, "
        f"not {text!r}"
    )


def injected_fault() -> InjectedFault | None:
    """Returns the fault that $GRT_GPU_FAULT asks the simulator to inject, if any."""
    text = os.environ.get("GRT_GPU_FAULT", "").strip()
    if not text:
        return None
    match = re.fullmatch(r"(fault|hang):([1-9]\d{0,8})", text, re.ASCII)
    if not match:
        raise InputError(f"GRT_GPU_FAULT must be fault:N or hang:N, where N counts job chains, not {text!r}")
    return InjectedFault("hang" if match[1] == "hang" else "fault", int(match[2]))


def gpu_timing() -> Timing:
    """Returns the simulated GPU's timing, which $GRT_GPU_TIMING names."""
    text = os.environ.get("GRT_GPU_TIMING", "").strip()
    for timing in CLOCKS:
        if timing == (text.lower() or "steady"):
            return timing
    raise InputError(f"GRT_GPU_TIMING must be steady, free or erratic, not {text!r}")


def gpu_seed() -> int | None:
    """Returns the seed that $GRT_GPU_SEED gives the simulated GPU's jitter and stalls, if any."""
    text = os.environ.get("GRT_GPU_SEED", "").strip()
    if not text:
        return None
    if not re.fullmatch(r"\d{1,18}", text, re.ASCII):
        raise InputError(f"GRT_GPU_SEED must be a whole number of at most 18 digits, not {text!r}")
    return int(text)


def optee_timeout() -> float:
    """Returns how many seconds $GRT_OPTEE_TIMEOUT lets the emulated machine be silent."""
    text = os.environ.get("GRT_OPTEE_TIMEOUT", "").strip() or "120"
    if not (re.fullmatch(r"\d{1,6}(\.\d*)?", text, re.ASCII) and float(text) > 0):
        raise InputError(f"GRT_OPTEE_TIMEOUT must be a positive number of seconds, not {text!r}")
    return float(text)
