/* Where things are on QEMU's machine `virt` with grt's device. grt/optee/layout.py has what the host needs of this. */
#ifndef QEMU_LAYOUT_H
#define QEMU_LAYOUT_H

/* Only the secure world reaches these. */
#define PROVISIONING_BASE 0x00200000UL /* in the secure flash, after the firmware */
#define PROVISIONING_SIZE 0x00800000UL
#define CONTROLLER_BASE 0x0b010000UL
#define ARENA_BASE 0x70000000UL
#define ARENA_SIZE 0x10000000UL

/* The normal world reaches these too, unless the controller has locked them. */
#define GPU_REGISTERS_BASE 0x0b000000UL
#define GPU_REGISTERS_SIZE 0x4000UL
#define GPU_MEMORY_BASE 0x80000000UL
#define GPU_MEMORY_LIMIT (16UL << 30)
#define GPU_SPI 100 /* the GPU's three lines share this interrupt */

/* The normal world's link to the host, which stands for whatever application would run there. */
#define DOORBELL_BASE 0x0b020000UL
#define MAILBOX_BASE 0x0c000000UL

/* The controller's registers. The GPU's time is simulated, so the controller is also its timer. */
enum controller_register {
	CONTROLLER_LOCK = 0x0, /* 1 or 0 */
	CONTROLLER_SCRUB = 0x4,
	CONTROLLER_DELAY = 0x8, /* lets this many microseconds pass */
	CONTROLLER_IDLE = 0xc, /* the same, but the interrupt ends it */
	CONTROLLER_TIME_LEFT = 0x10, /* of the last idling */
};

#endif
