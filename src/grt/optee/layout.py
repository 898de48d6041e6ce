"""Where things are on the emulated machine. `client_tee/optee/qemu_layout.h` has the same for C."""

MACHINE = (
    *("-machine", "virt,secure=on,gic-version=3,acpi=off", "-cpu", "cortex-a53", "-m", "768M"),
    *("-nodefaults", "-no-user-config", "-display", "none", "-no-reboot"),
)
KERNEL_BASE = 0x6000_0000
ROOT_BASE = 0x6800_0000
PROVISIONING_BASE = 0x20_0000
PROVISIONING_SIZE = 0x80_0000
GPU_REGISTERS_BASE = 0x0B00_0000
GPU_MEMORY_LIMIT = 16 << 30
ARENA_SIZE = 256 << 20
MAILBOX_SIZE = 4 << 20
