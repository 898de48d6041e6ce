/* The board: QEMU's machine `virt`, with a simulated GPU behind a controller. A port replaces this file. */
#include <crypto/crypto.h>
#include <io.h>
#include <kernel/interrupt.h>
#include <kernel/panic.h>
#include <mm/core_memprot.h>
#include <tee/tee_cryp_utl.h>

#include "board.h"
#include "grt_board.h"
#include "qemu_layout.h"

#define FIRST_SPI 32
#define GPU_IRQ_RAWSTAT 0x20
#define GPU_IRQ_CLEAR 0x24
#define GPU_COMMAND 0x30
#define HARD_RESET 2
#define RESET_DONE BIT(8)
#define RESET_POLL_US 100
#define RESET_LIMIT_US 1000000

/* What provisioning has written to the secure flash. */
struct flash {
	uint64_t memory_size;
	uint8_t entropy[64]; /* stands for a random number generator, and is new for each boot */
	uint64_t record_size;
	uint8_t record[];
};

register_phys_mem_pgdir(MEM_AREA_RAM_SEC, PROVISIONING_BASE, PROVISIONING_SIZE);
register_phys_mem_pgdir(MEM_AREA_IO_SEC, GPU_REGISTERS_BASE, CORE_MMU_PGDIR_SIZE);
register_phys_mem_pgdir(MEM_AREA_RAM_SEC, ARENA_BASE, ARENA_SIZE);
register_phys_mem_pgdir(MEM_AREA_RAM_SEC, GPU_MEMORY_BASE, GPU_MEMORY_LIMIT);

static vaddr_t registers, controller;
static uint8_t *memory;
static volatile bool interrupted;

/* The lines stay high until the recording clears their events, so the interrupt is masked until the next wait. */
static enum itr_return note_interrupt(struct itr_handler *handler)
{
	interrupt_mask(handler->chip, handler->it);
	interrupted = true;
	return ITRR_HANDLED;
}

static struct itr_handler gpu_interrupt = { .it = FIRST_SPI + GPU_SPI, .handler = note_interrupt };

static const struct flash *map_flash(void)
{
	return phys_to_virt(PROVISIONING_BASE, MEM_AREA_RAM_SEC, PROVISIONING_SIZE);
}

/* OP-TEE's default would seed its generator from the clock alone. */
void plat_rng_init(void)
{
	const struct flash *flash = map_flash();

	if (crypto_rng_init(flash->entropy, sizeof(flash->entropy)))
		panic();
}

struct grt_replayer *board_start_replayer(void)
{
	const struct flash *flash = map_flash();

	registers = (vaddr_t)phys_to_virt(GPU_REGISTERS_BASE, MEM_AREA_IO_SEC, CORE_MMU_PGDIR_SIZE);
	controller = registers + (CONTROLLER_BASE - GPU_REGISTERS_BASE);
	memory = phys_to_virt(GPU_MEMORY_BASE, MEM_AREA_RAM_SEC, GPU_MEMORY_LIMIT);
	if (flash->memory_size > GPU_MEMORY_LIMIT || flash->record_size > PROVISIONING_SIZE - sizeof(*flash))
		return NULL;
	/* This puts the interrupt in the secure group for good: Linux has no driver for the GPU here. */
	if (!gpu_interrupt.chip && interrupt_add_handler_with_chip(interrupt_get_main_chip(), &gpu_interrupt))
		return NULL;
	return grt_start(phys_to_virt(ARENA_BASE, MEM_AREA_RAM_SEC, ARENA_SIZE), ARENA_SIZE, flash->record,
			 flash->record_size, GPU_MEMORY_BASE, flash->memory_size);
}

void grt_board_lock(bool locked)
{
	io_write32(controller + CONTROLLER_LOCK, locked);
}

void grt_board_reset(void)
{
	grt_board_write(GPU_IRQ_CLEAR, RESET_DONE);
	grt_board_write(GPU_COMMAND, HARD_RESET);
	for (uint32_t waited = 0; !(grt_board_read(GPU_IRQ_RAWSTAT) & RESET_DONE); waited += RESET_POLL_US) {
		if (waited > RESET_LIMIT_US)
			panic("the GPU does not reset, so it stays locked");
		grt_board_delay(RESET_POLL_US);
	}
	grt_board_write(GPU_IRQ_CLEAR, RESET_DONE);
}

void grt_board_scrub(void)
{
	io_write32(controller + CONTROLLER_SCRUB, 1);
}

uint32_t grt_board_read(uint32_t offset)
{
	return io_read32(registers + offset);
}

void grt_board_write(uint32_t offset, uint32_t value)
{
	io_write32(registers + offset, value);
}

void grt_board_delay(uint32_t microseconds)
{
	io_write32(controller + CONTROLLER_DELAY, microseconds);
}

static uint32_t high_lines(void)
{
	static const uint32_t status[] = { 0x100c, 0x200c, 0x2c }; /* of the job, MMU and GPU lines */
	uint32_t lines = 0;

	for (size_t line = 0; line < ARRAY_SIZE(status); line++)
		if (grt_board_read(status[line]))
			lines |= BIT(line);
	return lines;
}

/* An interrupt only wakes the CPU. The GPU's own registers say whether it was real, so a false one changes nothing. */
uint32_t grt_board_wait_for_interrupt(uint32_t timeout_us)
{
	uint32_t lines = 0;

	do {
		interrupted = false;
		interrupt_unmask(gpu_interrupt.chip, gpu_interrupt.it);
		io_write32(controller + CONTROLLER_IDLE, timeout_us);
		isb(); /* A pending interrupt is taken here at the latest. */
		if (interrupted)
			lines = high_lines();
		else
			interrupt_mask(gpu_interrupt.chip, gpu_interrupt.it);
	} while (!lines && (timeout_us = io_read32(controller + CONTROLLER_TIME_LEFT)));
	return lines;
}

/* QEMU has no caches, so these two maintain none. */
uint8_t *grt_board_map(uint64_t address, uint64_t size __unused)
{
	return memory + (address - GPU_MEMORY_BASE);
}

void grt_board_flush(uint64_t address __unused, uint64_t size __unused)
{
	dsb();
}

bool grt_board_random(uint8_t *buffer, size_t size)
{
	return !crypto_rng_read(buffer, size);
}
