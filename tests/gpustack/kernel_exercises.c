/* Functions that use, and misuse, the kernel's API. They tell what happened through the log. */
#include <signal.h>
#include <sys/mman.h>

#include <host.h>
#include <linux/dma-mapping.h>
#include <linux/interrupt.h>
#include <linux/iopoll.h>
#include <linux/mutex.h>
#include <linux/of.h>
#include <linux/platform_device.h>
#include <linux/spinlock.h>
#include <linux/workqueue.h>

#define REG(offset) (devm_platform_ioremap_resource(NULL, 0) + (offset))
#define GPU_IRQ 3
#define RAWSTAT REG(0x20)
#define CLEAR REG(0x24)
#define MASK REG(0x28)
#define COMMAND REG(0x30)
#define RESET_DONE 0x100

static DECLARE_WAIT_QUEUE_HEAD(queue);
static DEFINE_SPINLOCK(lock);
static DEFINE_MUTEX(mutex);
static DEFINE_MUTEX(other_mutex);
static struct work_struct work, other_work;
static bool done;
static long counter;

long count(void) { return ++counter; }
u64 weigh(u64 a, u64 b, u64 c, u64 d, u64 e, u64 f) { return a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f; }
u64 ask_host(u64 op) { return host_call(op, 1, 2, 3, 4, 5, ~0ull); }
u64 peek(long offset) { return readl_relaxed(REG(offset)); }

static void start_reset(void)
{
	writel(1, COMMAND);
	writel_relaxed(RESET_DONE, MASK);
}

static void finish(struct work_struct *unused)
{
	printk("work");
	done = true;
	wake_up(&queue);
}

static irqreturn_t acknowledge(int irq, void *data)
{
	printk("handler %d", irq);
	writel(RESET_DONE, CLEAR);
	return IRQ_WAKE_THREAD;
}

static irqreturn_t defer(int irq, void *data)
{
	usleep_range(5, 10);
	schedule_work(&work);
	printk("thread");
	return IRQ_HANDLED;
}

long through_every_thread(void)
{
	long left;

	INIT_WORK(&work, finish);
	request_threaded_irq(GPU_IRQ, acknowledge, defer, IRQF_ONESHOT, "gpu", NULL);
	start_reset();
	udelay(1000);
	printk("caller waits");
	left = wait_event_timeout(queue, done, 50);
	printk("caller wakes");
	return left;
}

long wait_in_vain(long ms) { return wait_event_timeout(queue, done, msecs_to_jiffies(ms)); }

void delay_in_every_way(void)
{
	ndelay(1);
	udelay(20);
	usleep_range(300, 900);
	msleep(4);
}

long poll_for_reset(long timeout_us)
{
	u32 status;

	start_reset();
	return readl_poll_timeout(RAWSTAT, status, status & RESET_DONE, 4, timeout_us);
}

long spin_on_nothing(void)
{
	u32 status;

	return readl_relaxed_poll_timeout_atomic(RAWSTAT, status, status, 0, 30);
}

static void take_mutex(struct work_struct *unused)
{
	printk("work wants it");
	mutex_lock(&mutex);
	printk("work has it");
	mutex_unlock(&mutex);
}

void contend(void)
{
	INIT_WORK(&work, take_mutex);
	mutex_lock(&mutex);
	schedule_work(&work);
	wait_in_vain(1);
	printk("caller lets go");
	mutex_unlock(&mutex);
	flush_work(&work);
	printk("flushed");
}

void schedule_and_cancel(void)
{
	INIT_WORK(&work, finish);
	INIT_WORK(&other_work, take_mutex);
	printk("%d", schedule_work(&other_work));
	printk("%d", schedule_work(&work));
	printk("%d", schedule_work(&work));
	printk("%d", cancel_work_sync(&other_work));
}

void describe_tree(void)
{
	u32 value = 5;

	printk("%d", of_property_read_u32(NULL, "missing", &value) == -EINVAL && value == 5);
	printk("%d", of_property_read_u32(NULL, "compatible", &value) == -EOVERFLOW);
	of_property_read_u32(NULL, "job-timeout-ms", &value);
	printk("%u", value);
	printk("%d %d", platform_get_irq_byname(NULL, "mmu"), platform_get_irq_byname(NULL, "mm") == -ENXIO);
}

void classify_memory(void)
{
	dma_addr_t handle;
	char local, *heap = kmalloc(40, GFP_KERNEL), *dma = dma_alloc_attrs(NULL, 1, &handle, GFP_KERNEL, 0);

	printk("stack %d %d %d", object_is_on_stack(&local), object_is_on_stack(heap),
	       object_is_on_stack(&done));
	printk("dma %d %d", host_is_dma(dma), host_is_dma(heap));
	printk("heap %zu %d", ksize(heap), kcalloc(~0ul / 2 + 2, 2, GFP_KERNEL) == NULL);
	dma[3] = 42;
}

static volatile char *trap_page;

static void on_trap(int number)
{
	mprotect((void *)trap_page, 1, PROT_READ | PROT_WRITE);
	*trap_page = host_call(HOST_FIRST_EXTENSION, 0, 0, 0, 0, 0, 0);
}

long read_through_a_trap(void)
{
	struct sigaction trap = { .sa_handler = on_trap }, before;
	long value;

	trap_page = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	sigaction(SIGSEGV, &trap, &before);
	value = *trap_page;
	sigaction(SIGSEGV, &before, NULL);
	munmap((void *)trap_page, 1);
	return value;
}

static void wait_with_handler(irq_handler_t handler)
{
	request_irq(GPU_IRQ, handler, 0, "gpu", NULL);
	start_reset();
	wait_in_vain(10);
}

static irqreturn_t only_wake(int irq, void *data)
{
	wake_up(&queue);
	return IRQ_HANDLED;
}

static void take_both_mutexes(struct work_struct *unused)
{
	mutex_lock(&other_mutex);
	mutex_lock(&mutex);
}

void lock_in_both_orders(void)
{
	INIT_WORK(&work, take_both_mutexes);
	mutex_lock(&mutex);
	schedule_work(&work);
	wait_in_vain(1);
	mutex_lock(&other_mutex);
}

static void hand_over(void) { dma_sync_single_for_device(NULL, 0, 0, DMA_TO_DEVICE); }

void never_clear(void) { wait_with_handler(only_wake); }
void sleep_in_handler(void) { wait_with_handler(defer); }
void lock_twice(void) { spin_lock(&lock); spin_lock(&lock); }
void unlock_unheld(void) { spin_unlock(&lock); }
void keep_lock(void) { spin_lock(&lock); }
void sleep_locked(void) { spin_lock(&lock); mutex_lock(&mutex); }
void take_mutex_twice(void) { mutex_lock(&mutex); mutex_lock(&mutex); }
void release_free_mutex(void) { mutex_unlock(&mutex); }
void wait_for_ever(void) { wait_event(queue, done); }
void read_past_window(void) { peek(0x4000); }
void read_unaligned(void) { peek(2); }
void hand_over_twice(void) { hand_over(); hand_over(); }
void take_back_unasked(void) { dma_sync_single_for_cpu(NULL, 0, 0, DMA_FROM_DEVICE); }
void free_unallocated(void) { dma_free_attrs(NULL, 1, NULL, 0x80000000, 0); }

void log_pointers(void)
{
	printk("%p, 100%%p, %64pb and %d of %s", &counter, &counter, 7, "%p");
}
