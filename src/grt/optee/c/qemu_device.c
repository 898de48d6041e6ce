// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * A device for QEMU's machine `virt` that puts a simulated GPU behind a lock. This file uses QEMU's headers, and so has
 * QEMU's licence, unlike the rest of grt.
 *
 * QEMU itself enforces the lock, from the security state of each access. The GPU is another process, which shares its
 * memory with QEMU and answers requests on a socket. grt/optee/gpu_bus.py is that end.
 *
 * A request takes far longer than a real access, so two things spare most of them. Writes are posted: they travel with
 * the next request. And while nothing is under way in the GPU, reads are answered from a mirror of its registers.
 */
#include "qemu/osdep.h"

#include "exec/address-spaces.h"
#include "exec/memory.h"
#include "hw/irq.h"
#include "hw/qdev-properties.h"
#include "qapi/error.h"
#include "qemu/module.h"
#include "sysemu/hostmem.h"

#include "qemu_layout.h"

enum request_kind { READ, WRITE, SCRUB, DELAY, IDLE, DOORBELL };
enum { MAX_REQUESTS = 64 }; /* in one message */

struct request {
	uint32_t kind, offset, value;
};

struct reply {
	uint32_t value, lines, mirror_is_current;
};

struct gpu {
	DeviceState parent;
	HostMemoryBackend *memory, *arena, *mailbox;
	HostMemoryBackend *mirror; /* an int64_t for each register, which is negative for one that must be asked for */
	int32_t socket;
	struct request requests[MAX_REQUESTS];
	size_t posted;
	bool locked, mirror_is_current;
	uint32_t time_left;
	qemu_irq interrupt;
	MemoryRegion registers, controller, doorbell, normal_memory;
};

static uint32_t ask(struct gpu *gpu, enum request_kind kind, uint32_t offset, uint32_t value)
{
	struct reply reply;
	size_t size;

	gpu->requests[gpu->posted++] = (struct request){ kind, offset, value };
	gpu->mirror_is_current = false;
	if (kind == WRITE && gpu->posted < MAX_REQUESTS)
		return 0;
	size = gpu->posted * sizeof(*gpu->requests);
	gpu->posted = 0;
	if (TEMP_FAILURE_RETRY(send(gpu->socket, gpu->requests, size, MSG_NOSIGNAL)) != size ||
	    TEMP_FAILURE_RETRY(recv(gpu->socket, &reply, sizeof(reply), 0)) != sizeof(reply))
		_exit(EXIT_FAILURE); /* The GPU's process has ended. */
	qemu_set_irq(gpu->interrupt, reply.lines != 0);
	gpu->mirror_is_current = reply.mirror_is_current;
	return reply.value;
}

static MemTxResult read_register(void *device, hwaddr offset, uint64_t *value, unsigned size, MemTxAttrs access)
{
	struct gpu *gpu = device;
	const int64_t *mirror = memory_region_get_ram_ptr(host_memory_backend_get_memory(gpu->mirror));
	int64_t mirrored = gpu->mirror_is_current ? mirror[offset / sizeof(uint32_t)] : -1;

	if (gpu->locked && !access.secure)
		return MEMTX_DECODE_ERROR;
	*value = mirrored < 0 ? ask(gpu, READ, offset, 0) : mirrored;
	return MEMTX_OK;
}

static MemTxResult write_register(void *device, hwaddr offset, uint64_t value, unsigned size, MemTxAttrs access)
{
	struct gpu *gpu = device;

	if (gpu->locked && !access.secure)
		return MEMTX_DECODE_ERROR;
	ask(gpu, WRITE, offset, value);
	return MEMTX_OK;
}

static uint64_t read_controller(void *device, hwaddr offset, unsigned size)
{
	return offset == CONTROLLER_TIME_LEFT ? ((struct gpu *)device)->time_left : 0;
}

static void write_controller(void *device, hwaddr offset, uint64_t value, unsigned size)
{
	struct gpu *gpu = device;

	switch (offset) {
	case CONTROLLER_LOCK:
		gpu->locked = value;
		memory_region_set_enabled(&gpu->normal_memory, !gpu->locked);
		break;
	case CONTROLLER_SCRUB:
		ask(gpu, SCRUB, 0, 0);
		break;
	case CONTROLLER_DELAY:
		ask(gpu, DELAY, 0, value);
		break;
	case CONTROLLER_IDLE:
		gpu->time_left = ask(gpu, IDLE, 0, value);
		break;
	}
}

/* The whole machine stands still until the host has put another request in the mailbox. */
static uint64_t ring_doorbell(void *device, hwaddr offset, unsigned size)
{
	return ask(device, DOORBELL, 0, 0);
}

static void ignore_write(void *device, hwaddr offset, uint64_t value, unsigned size)
{
}

static const MemoryRegionOps register_ops = {
	.read_with_attrs = read_register, .write_with_attrs = write_register, .valid = { 4, 4 }
};
static const MemoryRegionOps controller_ops = { .read = read_controller, .write = write_controller, .valid = { 4, 4 } };
static const MemoryRegionOps doorbell_ops = { .read = ring_doorbell, .write = ignore_write, .valid = { 4, 4 } };

static void realize(DeviceState *device, Error **error)
{
	struct gpu *gpu = (struct gpu *)device;
	MemoryRegion *secure = (MemoryRegion *)object_resolve_path("/machine/secure-memory[0]", NULL);
	MemoryRegion *normal = get_system_memory(), *memory;
	Object *gic = object_resolve_path_type("", "arm-gicv3", NULL), *owner = OBJECT(device);

	if (!secure || !gic || !gpu->memory || !gpu->arena || !gpu->mailbox || !gpu->mirror) {
		error_setg(error, "it needs secure=on, gic-version=3, and all its memories");
		return;
	}
	gpu->interrupt = qdev_get_gpio_in(DEVICE(gic), GPU_SPI);
	memory = host_memory_backend_get_memory(gpu->memory);
	memory_region_init_io(&gpu->registers, owner, &register_ops, gpu, "gpu-registers", GPU_REGISTERS_SIZE);
	memory_region_init_io(&gpu->controller, owner, &controller_ops, gpu, "gpu-controller", 0x1000);
	memory_region_init_io(&gpu->doorbell, owner, &doorbell_ops, gpu, "doorbell", 0x1000);
	memory_region_init_alias(&gpu->normal_memory, owner, "gpu-memory", memory, 0, memory_region_size(memory));

	memory_region_add_subregion(secure, CONTROLLER_BASE, &gpu->controller);
	memory_region_add_subregion(secure, ARENA_BASE, host_memory_backend_get_memory(gpu->arena));
	memory_region_add_subregion(secure, GPU_MEMORY_BASE, memory);
	memory_region_add_subregion(normal, GPU_REGISTERS_BASE, &gpu->registers);
	memory_region_add_subregion(normal, GPU_MEMORY_BASE, &gpu->normal_memory);
	memory_region_add_subregion(normal, DOORBELL_BASE, &gpu->doorbell);
	/* The mailbox covers the machine's empty platform bus. */
	memory_region_add_subregion_overlap(normal, MAILBOX_BASE, host_memory_backend_get_memory(gpu->mailbox), 1);
}

static Property properties[] = {
	DEFINE_PROP_LINK("memory", struct gpu, memory, TYPE_MEMORY_BACKEND, HostMemoryBackend *),
	DEFINE_PROP_LINK("arena", struct gpu, arena, TYPE_MEMORY_BACKEND, HostMemoryBackend *),
	DEFINE_PROP_LINK("mailbox", struct gpu, mailbox, TYPE_MEMORY_BACKEND, HostMemoryBackend *),
	DEFINE_PROP_LINK("mirror", struct gpu, mirror, TYPE_MEMORY_BACKEND, HostMemoryBackend *),
	DEFINE_PROP_INT32("socket", struct gpu, socket, -1),
	DEFINE_PROP_END_OF_LIST(),
};

static void init_class(ObjectClass *class, void *unused)
{
	DEVICE_CLASS(class)->realize = realize;
	device_class_set_props(DEVICE_CLASS(class), properties);
}

static void register_type(void)
{
	static const TypeInfo type = {
		.name = "grt-gpu", .parent = TYPE_DEVICE, .instance_size = sizeof(struct gpu), .class_init = init_class
	};

	type_register_static(&type);
}

type_init(register_type)
