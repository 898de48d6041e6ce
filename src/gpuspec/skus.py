"""Lists the GPU models (SKUs) that grt can simulate and record for.

The G71's ID values are those of a real part. The others' are partly inferred.
"""

from dataclasses import dataclass

from gpuspec.registers import Domain, PowerReg, Reg


@dataclass(frozen=True)
class Sku:
    """A GPU model: its family, its number of cores, and the values of its ID and feature registers."""

    name: str
    family: str
    gpu_id: int
    cores: int
    l2_features: int
    mem_features: int
    slot_features: tuple[int, int, int]
    thread_features: tuple[int, int, int, int]
    texture_features: tuple[int, int, int, int]
    coherency_features: int

    @property
    def has_aarch64_tables(self) -> bool:
        return self.family == "bifrost"

    @property
    def core_mask(self) -> int:
        return (1 << self.cores) - 1

    def id_registers(self) -> dict[int, int]:
        """Returns the value of each ID and feature register, by offset."""
        values: dict[int, int] = {
            Reg.GPU_ID: self.gpu_id,
            Reg.L2_FEATURES: self.l2_features,
            Reg.TILER_FEATURES: 0x809,
            Reg.MEM_FEATURES: self.mem_features,
            Reg.MMU_FEATURES: 0x2830,
            Reg.AS_PRESENT: 0xFF,
            Reg.JS_PRESENT: 0x7,
            Reg.COHERENCY_FEATURES: self.coherency_features,
            Domain.SHADER + PowerReg.PRESENT_LO: self.core_mask,
            Domain.TILER + PowerReg.PRESENT_LO: 1,
            Domain.L2 + PowerReg.PRESENT_LO: 1,
        }
        for first, features in (
            (Reg.JS0_FEATURES, self.slot_features),
            (Reg.THREAD_MAX_THREADS, self.thread_features),
            (Reg.TEXTURE_FEATURES_0, self.texture_features),
        ):
            values |= {first + 4 * index: value for index, value in enumerate(features)}
        return values


_BIFROST_SLOTS = (0x20E, 0x4FE, 0x7E)
_BIFROST_TEXTURES = (0xFFFFFFFF, 0x00FF0FFF, 0xFE3FFFFF, 0)

SKUS = {
    sku.name: sku
    for sku in (
        Sku(
            name="g71-mp8",
            family="bifrost",
            gpu_id=0x60A00002,
            cores=8,
            l2_features=0x07130206,
            mem_features=0x101,
            slot_features=_BIFROST_SLOTS,
            thread_features=(0x180, 0x180, 0x180, 0x0A046000),
            texture_features=_BIFROST_TEXTURES,
            coherency_features=2,
        ),
        Sku(
            name="g52-mp2",
            family="bifrost",
            gpu_id=0x72120000,
            cores=2,
            l2_features=0x07110206,
            mem_features=1,
            slot_features=_BIFROST_SLOTS,
            thread_features=(0x300, 0x180, 0x180, 0x0A046000),
            texture_features=_BIFROST_TEXTURES,
            coherency_features=0,
        ),
        Sku(
            name="t860-mp4",
            family="midgard",
            gpu_id=0x08602000,
            cores=4,
            l2_features=0x07120206,
            mem_features=1,
            slot_features=(0x20E, 0x1FE, 0x7E),
            thread_features=(0x100, 0x100, 0x100, 0x0A040400),
            texture_features=(0x00FE001E, 0xFFFF, 0x9F81FFFF, 0),
            coherency_features=0,
        ),
    )
}
DEFAULT_SKU = "g71-mp8"
