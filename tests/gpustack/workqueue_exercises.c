/* What test_workqueues.py runs. Each function logs what it sees. */
#include <linux/slab.h>
#include <linux/wait.h>
#include <linux/workqueue.h>

static DECLARE_WAIT_QUEUE_HEAD(nothing);
static struct workqueue_struct *queue;
static struct work_struct work, other;
static struct delayed_work early, late;
static int runs, wanted_runs;

#define now_ms() ((int)(ktime_get() / NSEC_PER_MSEC))

static void rest(long milliseconds) { wait_event_timeout(nothing, false, msecs_to_jiffies(milliseconds)); }
static void count(struct work_struct *self) { runs++; }
static void tell_time(struct work_struct *self) { printk("%s at %d", self == &late.work ? "late" : "early", now_ms()); }

static void repeat(struct work_struct *self)
{
	if (++runs != wanted_runs)
		queue_work(queue, self);
}

static void rest_and_repeat(struct work_struct *self)
{
	rest(10);
	repeat(self);
}

static void begin(work_func_t function, int limit)
{
	queue = alloc_ordered_workqueue("test", 0);
	wanted_runs = limit;
	INIT_WORK(&work, function);
	INIT_WORK(&other, count);
	INIT_DELAYED_WORK(&early, tell_time);
	INIT_DELAYED_WORK(&late, tell_time);
	queue_work(queue, &work);
}

void destroy_drains(void)
{
	begin(rest_and_repeat, 3);
	destroy_workqueue(queue);
	printk("%d runs", runs);
}

void cancel_stops_work_that_repeats(void)
{
	begin(rest_and_repeat, 100);
	rest(15);
	printk("pending %d", cancel_work_sync(&work));
	rest(50);
	printk("%d runs", runs);
	printk("queued %d", queue_work(queue, &work));
}

void flush_waits_for_one_run(void)
{
	begin(rest_and_repeat, 100);
	printk("waited %d", flush_work(&work));
	printk("%d runs", runs);
	flush_workqueue(queue);
	printk("%d runs", runs);
	cancel_work_sync(&work);
	printk("waited %d", flush_work(&work));
}

void endless_work_starves_no_one(void)
{
	begin(repeat, -1);
	rest(3);
	flush_work(&work);
	printk("pending %d", cancel_work_sync(&work));
}

void queues_are_apart(void)
{
	struct workqueue_struct *idle = alloc_workqueue("idle", WQ_UNBOUND, 0);

	begin(count, 0);
	destroy_workqueue(idle);
	printk("%d runs", runs);
}

static void flush_other(struct work_struct *self)
{
	schedule_work(&other);
	flush_work(&other);
	printk("%d runs", runs);
}

void work_flushes_another_queue(void) { begin(flush_other, 0); }

static void add_from_outside(struct work_struct *self) { queue_work(queue, &early.work); }

void a_draining_queue_takes_only_its_own(void)
{
	begin(count, 0);
	cancel_work(&work);
	INIT_WORK(&other, add_from_outside);
	schedule_work(&other);
	queue_work(queue, &work);
	drain_workqueue(queue);
}

static void free_self(struct work_struct *self)
{
	runs++;
	__builtin_memset(self, 0xff, sizeof(*self));
	kfree(self);
}

void work_may_free_itself(void)
{
	struct work_struct *own = kmalloc(sizeof(*own), GFP_KERNEL);

	INIT_WORK(own, free_self);
	schedule_work(own);
	flush_workqueue(system_wq);
	printk("%d runs", runs);
}

void delays_end_in_order(void)
{
	begin(count, 0);
	queue_delayed_work(queue, &late, 30);
	schedule_delayed_work(&early, 10);
	printk("queued again %d", queue_delayed_work(queue, &late, 1));
	flush_workqueue(queue);
	printk("pending %d", delayed_work_pending(&late));
	rest(50);
}

void delays_can_be_cut_short(void)
{
	begin(count, 0);
	queue_delayed_work(queue, &late, 30);
	printk("pending %d", mod_delayed_work(queue, &late, 5));
	rest(7);
	printk("pending %d", mod_delayed_work(queue, &early, 100));
	printk("waited %d", flush_delayed_work(&early));
}

static void tick(struct work_struct *self)
{
	runs++;
	rest(4);
	schedule_delayed_work(to_delayed_work(self), 6);
}

void cancel_stops_periodic_work(void)
{
	INIT_DELAYED_WORK(&early, tick);
	schedule_delayed_work(&early, 0);
	rest(22);
	printk("pending %d", cancel_delayed_work_sync(&early));
	schedule_delayed_work(&early, 5);
	printk("pending %d", cancel_delayed_work(&early));
	rest(50);
	printk("%d runs", runs);
}

static void flush_self(struct work_struct *self) { flush_work(self); }

void work_flushes_itself(void) { begin(flush_self, 0); }

void destroy_before_a_delay_ends(void)
{
	begin(count, 0);
	queue_delayed_work(queue, &late, 30);
	destroy_workqueue(queue);
}
