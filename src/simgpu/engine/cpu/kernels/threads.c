/* The cpu engine's thread pool, and the library's entry points (engine_*), which Python calls by ctypes.
 *
 * Each call of `run_tasks` that uses several workers is a round. The tasks are dealt out in equal contiguous
 * shares, each with an atomic counter. A worker runs its own share, and then steals from the others. The
 * calling thread is worker 0, and never waits for a helper thread to wake: it takes over the tasks of any
 * that is late, and waits only for those that are busy. Between rounds a helper spins for a millisecond, and
 * then sleeps on a futex. */
#define _GNU_SOURCE
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "kernels.h"

#define EXPORT __attribute__((visibility("default")))

enum {
	MAX_WORKERS = 64,
	CACHE_LINE = 64,
	CYCLES_PER_WORKER = 10000, /* less work than this is not worth moving to another core's cache */
	SPIN_NANOSECONDS = 1000000, /* enough to stay awake between one submission and the next */
	PAUSES_PER_YIELD = 64,
	VALUES_BYTES = (MAX_VALUES + 1) * VALUE_SIZE * sizeof(float),
};

/* One worker of the pool. It has cache lines of its own, since other workers update `next`. */
struct member {
	_Alignas(CACHE_LINE) _Atomic int64_t next; /* its own share of the tasks, which others may steal from */
	int64_t end, scratch_bytes;
	struct worker worker;
	struct engine *engine;
	pthread_t thread;
};

struct engine {
	struct member members[MAX_WORKERS];
	int64_t threads, workers;
	pid_t owner;
	task_function *function;
	const void *plan;
	_Alignas(CACHE_LINE) _Atomic uint32_t round;
	_Atomic int open, busy_helpers, sleepers, ending; /* helpers may join a round only while it is `open` */
};

static void spin_pause(int64_t spins)
{
	if (spins % PAUSES_PER_YIELD == 0)
		sched_yield();
#if defined(__x86_64__)
	__builtin_ia32_pause();
#endif
}

static int64_t nanoseconds(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void run_and_steal_tasks(struct engine *engine, int64_t number)
{
	for (int64_t i = 0; i < engine->workers; i++) {
		struct member *victim = &engine->members[(number + i) % engine->workers];
		for (int64_t task; (task = victim->next++) < victim->end;)
			engine->function(engine->plan, task, &engine->members[number].worker);
	}
}

/* Waits until the round's number differs from `last`, and returns the new one. */
static uint32_t await_round(struct engine *engine, uint32_t last)
{
	int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
	for (int64_t spins = 1; engine->round == last; spins++) {
		spin_pause(spins);
		if (spins % PAUSES_PER_YIELD == 0 && nanoseconds() > deadline) {
			engine->sleepers++;
			syscall(SYS_futex, &engine->round, FUTEX_WAIT_PRIVATE, last, NULL, NULL, 0);
			engine->sleepers--;
		}
	}
	return engine->round;
}

static void start_round(struct engine *engine)
{
	engine->round++;
	if (engine->sleepers)
		syscall(SYS_futex, &engine->round, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void *helper_main(void *argument)
{
	struct member *member = argument;
	struct engine *engine = member->engine;
	for (uint32_t round = 0; round = await_round(engine, round), !engine->ending;) {
		engine->busy_helpers++; /* before looking, so that the caller cannot move on unaware */
		if (engine->open && member - engine->members < engine->workers)
			run_and_steal_tasks(engine, member - engine->members);
		engine->busy_helpers--;
	}
	return NULL;
}

static void wipe_and_free(float **memory, int64_t bytes)
{
	if (*memory)
		explicit_bzero(*memory, bytes);
	free(*memory);
	*memory = NULL;
}

static bool allocate_once(float **memory, int64_t bytes)
{
	if (!*memory && !posix_memalign((void **)memory, CACHE_LINE, bytes))
		memset(*memory, 0, bytes); /* idle lanes compute on it, and stray denormals would be slow */
	return *memory;
}

int64_t workers_for(const struct engine *engine, double cycles)
{
	double worthwhile = cycles / CYCLES_PER_WORKER;
	return worthwhile >= engine->threads ? engine->threads : max_of(1, (int64_t)worthwhile);
}

bool run_tasks(struct engine *engine, int64_t workers, task_function *function, const void *plan,
	       int64_t tasks, int64_t scratch_floats)
{
	int64_t bytes = max_of(scratch_floats, 1) * sizeof(float);
	workers = min_of(workers, tasks);
	for (int64_t i = 0; i < workers; i++) {
		struct member *member = &engine->members[i];
		if (member->scratch_bytes < bytes) {
			wipe_and_free(&member->worker.scratch, member->scratch_bytes);
			member->scratch_bytes = bytes;
		}
		if (!allocate_once(&member->worker.scratch, member->scratch_bytes) ||
		    !allocate_once(&member->worker.values, VALUES_BYTES)) {
			member->scratch_bytes = member->worker.scratch ? member->scratch_bytes : 0;
			return false;
		}
		member->worker.prepared = -1;
		member->next = tasks * i / workers;
		member->end = tasks * (i + 1) / workers;
	}
	engine->workers = workers, engine->function = function, engine->plan = plan;
	if (workers > 1) {
		engine->open = true;
		start_round(engine);
	}
	run_and_steal_tasks(engine, 0);
	engine->open = false;
	for (int64_t spins = 1; workers > 1 && engine->busy_helpers; spins++)
		spin_pause(spins);
	return true;
}

/* Starts a pool, with fewer threads if the system has no more. Returns NULL if there is no memory. */
EXPORT struct engine *engine_create(int64_t threads)
{
	struct engine *engine = aligned_alloc(CACHE_LINE, sizeof *engine);
	if (!engine)
		return NULL;
	memset(engine, 0, sizeof *engine);
	engine->owner = getpid();
	sigset_t all, before; /* signals are for Python's thread */
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	for (engine->threads = 1; engine->threads < min_of(threads, MAX_WORKERS); engine->threads++) {
		struct member *member = &engine->members[engine->threads];
		member->engine = engine;
		if (pthread_create(&member->thread, NULL, helper_main, member))
			break;
	}
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return engine;
}

/* Zeroes and frees every worker's memory, which may hold secrets. */
EXPORT void engine_scrub(struct engine *engine)
{
	for (struct member *member = engine->members; member < engine->members + engine->threads; member++) {
		wipe_and_free(&member->worker.scratch, member->scratch_bytes);
		wipe_and_free(&member->worker.values, VALUES_BYTES);
		member->scratch_bytes = 0;
	}
}

EXPORT void engine_destroy(struct engine *engine)
{
	engine->ending = true;
	start_round(engine);
	for (int64_t i = 1; i < engine->threads && engine->owner == getpid(); i++) /* a fork has no helpers */
		pthread_join(engine->members[i].thread, NULL);
	engine_scrub(engine);
	free(engine);
}

/* Runs the jobs in order. Returns false at the first for which there is not enough scratch memory. */
EXPORT bool engine_run(struct engine *engine, const struct job *const *jobs, int64_t count)
{
	static bool (*const kernels[])(struct engine *, const struct job *) = {
		[ELEMENTWISE] = run_elementwise,
		[WINDOW] = run_window,
		[CONVOLUTION] = run_convolution,
		[PACKING] = run_packing,
		[PRODUCT] = run_product,
		[REDUCTION] = run_reduction,
		[LOOKUP] = run_lookup,
		[CORRELATION] = run_correlation,
		[WIDE_PROGRAM] = run_wide,
		[RECURRENCE] = run_recurrence,
		[INTEGER_PRODUCT] = run_integer_product,
		[BLOCK_PRODUCT] = run_block_product,
		[TRANSPOSED_BLOCK_PRODUCT] = run_transposed_block_product,
		[BLOCK_LOOKUP] = run_block_lookup,
		[ATTENTION] = run_attention,
		[SAMPLE] = run_sample,
		[SCATTER] = run_scatter,
	};
	for (int64_t i = 0; i < count; i++)
		if (!kernels[jobs[i]->kind](engine, jobs[i]))
			return false;
	return true;
}

/* A word in a job's structures that holds a size, and the position of that size's value. */
struct blank {
	int64_t *word;
	int64_t position;
};

/* Writes the current values of sizes into jobs that were planned for all their values. */
EXPORT void engine_fill(const struct blank *blanks, int64_t count, const int64_t *values)
{
	for (int64_t i = 0; i < count; i++)
		*blanks[i].word = values[blanks[i].position];
}
