"""The environment variables that set up a TEE."""

import os
import re

from client_tee.protocol.commands import SECURE_MEMORY_MIB
from grt.errors import InputError
from simgpu.fault_injection import InjectedFault


def debug() -> bool:
    return os.environ.get("GRT_TEE_DEBUG", "").strip().lower() not in ("", "0", "false", "no", "off")


def secure_memory_mib() -> int | None:
    if not (text := os.environ.get("GRT_SECURE_MEMORY", "").strip()):
        return None
    match = re.fullmatch(r"(\d{1,9}) *(?:([MG])(?:iB)?)?", text, re.ASCII | re.IGNORECASE)
    mib = int(match[1]) << 10 * (match[2] in ("G", "g")) if match else 0
    if mib not in SECURE_MEMORY_MIB:
        raise InputError(f"GRT_SECURE_MEMORY={text!r} is no size from 1MiB to 16GiB; write it like 512MiB")
    return mib


def injection() -> InjectedFault | None:
    if not (text := os.environ.get("GRT_GPU_FAULT", "").strip()):
        return None
    if not (match := re.fullmatch(r"(fault|hang):([1-9]\d{0,8})", text, re.ASCII)):
        raise InputError(f"GRT_GPU_FAULT={text!r} is not like fault:3 or hang:3; mend or unset it")
    return InjectedFault("hang" if match[1] == "hang" else "fault", int(match[2]))
