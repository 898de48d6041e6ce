/* The registers of a Mali job-manager GPU. Those marked 64 have their high half 4 bytes later. */
#pragma once

#define GPU_ID 0x000
#define L2_FEATURES 0x004
#define CORE_FEATURES 0x008
#define TILER_FEATURES 0x00c
#define MEM_FEATURES 0x010
#define MMU_FEATURES 0x014
#define   MMU_FEATURES_VA_BITS(value) ((value) & 0xff)
#define AS_PRESENT 0x018
#define JS_PRESENT 0x01c

#define GPU_IRQ_CLEAR 0x024
#define GPU_IRQ_MASK 0x028
#define GPU_IRQ_STATUS 0x02c
#define   GPU_IRQ_FAULT 0x1
#define   GPU_IRQ_MULTIPLE_FAULTS 0x80
#define   GPU_IRQ_RESET_DONE 0x100
#define   GPU_IRQ_POWER_CHANGED_ALL 0x400
#define   GPU_IRQ_SAMPLE_DONE 0x10000
#define GPU_COMMAND 0x030
#define   GPU_COMMAND_SOFT_RESET 1
#define   GPU_COMMAND_HARD_RESET 2
#define GPU_STATUS 0x034
#define   GPU_STATUS_PROTECTED_MODE 0x80
#define LATEST_FLUSH 0x038
#define GPU_FAULTSTATUS 0x03c
#define GPU_FAULTADDRESS 0x040 /* 64 */

#define THREAD_MAX_THREADS 0x0a0
#define THREAD_MAX_WORKGROUP_SIZE 0x0a4
#define THREAD_MAX_BARRIER_SIZE 0x0a8
#define THREAD_FEATURES 0x0ac
#define TEXTURE_FEATURES(n) (0x0b0 + 4 * (n))
#define JS_FEATURES(slot) (0x0c0 + 4 * (slot))
#define THREAD_TLS_ALLOC 0x310

/* Bitmaps of cores, all 64. */
#define SHADER_PRESENT 0x100
#define TILER_PRESENT 0x110
#define L2_PRESENT 0x120
#define STACK_PRESENT 0xe00
#define SHADER_READY 0x140
#define TILER_READY 0x150
#define L2_READY 0x160
#define SHADER_PWRON 0x180
#define TILER_PWRON 0x190
#define SHADER_PWRTRANS 0x200
#define TILER_PWRTRANS 0x210
#define L2_PWRTRANS 0x220

#define COHERENCY_FEATURES 0x300 /* a bit per protocol */
#define COHERENCY_ENABLE 0x304
#define   COHERENCY_ACE_LITE 0
#define   COHERENCY_ACE 1
#define   COHERENCY_NONE 31

#define JM_CONFIG 0xf00
#define   JM_FORCE_ACE_LITE_FEATURE 0x4
#define SHADER_CONFIG 0xf04
#define   SHADER_ALLOW_ATTRIBUTE_TYPES 0x10000
#define TILER_CONFIG 0xf08
#define L2_MMU_CONFIG 0xf0c
#define   L2_MMU_ALLOW_SNOOP_DISPARITY 0x10

#define JOB_IRQ_RAWSTAT 0x1000
#define JOB_IRQ_CLEAR 0x1004
#define JOB_IRQ_MASK 0x1008
#define JOB_IRQ_STATUS 0x100c
#define   JOB_IRQ_DONE(slot) (0x1u << (slot))
#define   JOB_IRQ_FAILED(slot) (0x10000u << (slot))
#define JOB_IRQ_JS_STATE 0x1010
#define   JS_STATE_BUSY(slot) (0x10001u << (slot))

#define JS_BASE(slot) (0x1800 + 0x80 * (slot))
#define JS_COMMAND(slot) (JS_BASE(slot) + 0x20)
#define   JS_COMMAND_START 1
#define   JS_COMMAND_HARD_STOP 3
#define JS_STATUS(slot) (JS_BASE(slot) + 0x24)
#define   JS_STATUS_DONE 0x01
#define JS_HEAD_NEXT(slot) (JS_BASE(slot) + 0x40) /* 64 */
#define JS_AFFINITY_NEXT(slot) (JS_BASE(slot) + 0x50) /* 64 */
#define JS_CONFIG_NEXT(slot) (JS_BASE(slot) + 0x58)
#define   JS_CONFIG_FLUSH_BEFORE 0x300
#define   JS_CONFIG_FLUSH_AFTER 0x3000
#define   JS_CONFIG_FLUSH_REDUCTION 0x4000
#define   JS_CONFIG_PRIORITY(n) ((n) << 16)
#define JS_COMMAND_NEXT(slot) (JS_BASE(slot) + 0x60)
#define JS_FLUSH_ID_NEXT(slot) (JS_BASE(slot) + 0x70)

#define MMU_IRQ_CLEAR 0x2004
#define MMU_IRQ_MASK 0x2008
#define MMU_IRQ_STATUS 0x200c

#define AS_BASE(space) (0x2400 + 0x40 * (space))
#define AS_TRANSTAB(space) (AS_BASE(space) + 0x00) /* 64 */
#define   AS_TRANSTAB_LEGACY_WALK 0x7
#define AS_MEMATTR(space) (AS_BASE(space) + 0x08) /* 64 */
#define   AS_MEMATTR_LEGACY 0x8d884d4f48ull
#define   AS_MEMATTR_AARCH64 0x4c8d888d8f88ull
#define AS_LOCKADDR(space) (AS_BASE(space) + 0x10) /* 64 */
#define AS_COMMAND(space) (AS_BASE(space) + 0x18)
#define   AS_COMMAND_UPDATE 1
#define   AS_COMMAND_LOCK 2
#define   AS_COMMAND_FLUSH_PT 4
#define   AS_COMMAND_FLUSH_MEM 5
#define AS_FAULTSTATUS(space) (AS_BASE(space) + 0x1c)
#define AS_FAULTADDRESS(space) (AS_BASE(space) + 0x20) /* 64 */
#define AS_STATUS(space) (AS_BASE(space) + 0x28)
#define   AS_STATUS_ACTIVE 0x1
#define AS_TRANSCFG(space) (AS_BASE(space) + 0x30) /* 64, Bifrost only */
#define   AS_TRANSCFG_UNMAPPED 0x1
#define   AS_TRANSCFG_AARCH64_4K 0x6
#define   AS_TRANSCFG_CACHED_WALKS 0x42000000
#define AS_FAULTEXTRA(space) (AS_BASE(space) + 0x38) /* 64, Bifrost only */
