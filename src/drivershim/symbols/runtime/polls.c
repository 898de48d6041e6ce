/*
 * Turns a simple polling loop into a description that the device can run with no round trips.
 *
 * It explores the loop by running one iteration with its variables symbolic, once along
 * each path. The rewriter has shown that an iteration changes nothing but those variables, so it can
 * be run again, or given up at any point, and the loop then runs as ordinary code.
 *
 * Paths are explored depth first, so the steps that each one adds are the tree of steps in prefix
 * order. The description is the variables' first values and then that tree. Loop slots are numbered
 * here: the driver's variables, the two below, and then the reads along a path.
 *
 * A poll's delays are constants. So where a delay changes with a variable, the back-off, each path starts by
 * branching on that variable, which is then a number. Its values are found as the paths produce them.
 *
 * The kernel's clock stands still in a poll, since the number of iterations varies. But a driver may look at the
 * clock again to see whether the loop has timed out, so an exit that the clock has decided moves it on.
 */

enum { ELAPSED_NS, EXIT_TAKEN, OWN_VARIABLES };
enum { TIMED_OUT = 1 << 16 }; /* is added to the number of such an exit */
enum { MAX_PATHS = 64, MAX_DECISIONS = 16, MAX_DESCRIPTION_WORDS = 1 << 14, JUMP_BUFFER_WORDS = 128 };
enum { MAX_BACK_OFF_VALUES = 16, MAX_PATHS_WITH_BACK_OFF = 128 };
enum { NS_PER_SECOND = 1000000000, NS_PER_TICK_READ = 1000, TICK_FRACTION_BITS = 40 };

_Bool grt_exploring;
grt_word grt_iteration_start[JUMP_BUFFER_WORDS] __attribute__((aligned(16)));

static struct {
	grt_site site;
	struct grt_variable variables[GRT_MAX_LOOP_VARIABLES];
	grt_value first_values[GRT_MAX_LOOP_VARIABLES];
	unsigned int count;
	unsigned int paths;
	int exit; /* the last one found */
	_Bool several_exits, reads, uses_clock;
	grt_word description[MAX_DESCRIPTION_WORDS], *end;
} loop;

static struct {
	int index; /* among the loop's variables, or GRT_NO_BACK_OFF */
	grt_word values[MAX_BACK_OFF_VALUES]; /* in rising order */
	unsigned int count;
} back_off;

static struct {
	struct {
		grt_tag condition;
		_Bool taken;
	} decisions[MAX_DECISIONS];
	unsigned int depth;
	unsigned int shared; /* the decisions that lead to where this path parts from the last */
	unsigned int reads;
	grt_word elapsed_ns;
} path;

static grt_value variable_slot(unsigned int index)
{
	return grt_loop_slot(index, loop.variables[index].type);
}

/* Returns the back-off's value on the current path, after the branches of a binary search for it. */
static grt_value choose_back_off(void)
{
	unsigned int low = 0, high = back_off.count - 1;

	while (low < high) {
		unsigned int middle = (low + high + 1) / 2;
		grt_value limit = grt_concrete(back_off.values[middle]);

		if (grt_truth(loop.site, grt_apply(loop.site, 64, GRT_LTU, variable_slot(back_off.index), limit)))
			high = middle - 1;
		else
			low = middle;
	}
	return grt_concrete(back_off.values[low]);
}

/* Explores the loop again if the next iteration would start with a back-off that is not known yet. */
static void learn_back_off(void)
{
	grt_word value = grt_force(loop.site, *loop.variables[back_off.index].value);
	unsigned int at;

	for (at = 0; at < back_off.count; at++)
		if (back_off.values[at] == value)
			return;
	if (back_off.count == MAX_BACK_OFF_VALUES)
		grt_abandon_poll();
	for (at = back_off.count++; at && back_off.values[at - 1] > value; at--)
		back_off.values[at] = back_off.values[at - 1];
	back_off.values[at] = value;
	grt_restart_poll();
}

static void start_path(unsigned int shared)
{
	path.shared = shared;
	path.depth = path.reads = path.elapsed_ns = 0;
	for (unsigned int index = 0; index < loop.count; index++)
		*loop.variables[index].value = variable_slot(index);
	if (back_off.index != GRT_NO_BACK_OFF)
		*loop.variables[back_off.index].value = choose_back_off();
}

static void make_room(unsigned int words)
{
	if (loop.end + words > loop.description + MAX_DESCRIPTION_WORDS)
		grt_abandon_poll();
}

static void add_word(grt_word word)
{
	make_room(1);
	if (path.depth >= path.shared)
		*loop.end++ = word;
}

static void add_value(grt_value value)
{
	make_room(MAX_ENCODED_WORDS);
	if (path.depth >= path.shared)
		loop.end = grt_encode(loop.end, value);
}

static void start_exploring(void)
{
	grt_exploring = 1;
	loop.end = loop.description;
	loop.paths = loop.several_exits = loop.reads = loop.uses_clock = 0;
	loop.exit = GRT_REPEAT;
	*loop.end++ = loop.count;
	for (unsigned int index = 0; index < loop.count; index++)
		loop.end = grt_encode(loop.end, loop.first_values[index]);
	start_path(0);
}

_Static_assert(1 + GRT_MAX_LOOP_VARIABLES * MAX_ENCODED_WORDS < MAX_DESCRIPTION_WORDS, "first values fit");

void grt_begin_poll(grt_site site, const struct grt_variable *variables, unsigned int count, int back_off_index)
{
	back_off.index = back_off_index;
	back_off.count = 0;
	if (back_off.index != GRT_NO_BACK_OFF)
		back_off.values[back_off.count++] = grt_force(site, *variables[back_off.index].value);
	loop.site = site;
	loop.count = count;
	for (unsigned int index = 0; index < count; index++) {
		loop.variables[index] = variables[index];
		loop.first_values[index] = *variables[index].value;
	}
	start_exploring();
}

/* Discards the description so far, and explores the loop again from its first path. */
void grt_restart_poll(void)
{
	start_exploring();
	grt_longjmp(grt_iteration_start, 1);
}

/* Gives up describing the loop, restores its variables, and runs it as ordinary code. */
void grt_abandon_poll(void)
{
	grt_exploring = 0;
	for (unsigned int index = 0; index < loop.count; index++)
		*loop.variables[index].value = loop.first_values[index];
	grt_longjmp(grt_iteration_start, 1);
}

grt_value grt_poll_read(unsigned int offset)
{
	unsigned int index = loop.count + OWN_VARIABLES + path.reads++;

	loop.reads = 1;
	add_word(STEP_READ);
	add_word(offset);
	add_word(index);
	return grt_loop_slot(index, 32);
}

void grt_poll_delay(grt_word nanoseconds)
{
	grt_word microseconds = (nanoseconds + 999) / 1000;

	path.elapsed_ns += microseconds * 1000;
	add_word(STEP_DELAY);
	add_word(microseconds);
}

static grt_value elapsed_plus(grt_word nanoseconds)
{
	grt_value before = grt_loop_slot(loop.count + ELAPSED_NS, 64);

	return grt_apply(loop.site, 64, GRT_ADD, before, grt_concrete(nanoseconds + path.elapsed_ns));
}

grt_value grt_poll_clock(grt_word nanoseconds_per_call)
{
	loop.uses_clock = 1;
	path.elapsed_ns += nanoseconds_per_call;
	return elapsed_plus(host_clock_ns());
}

/*
 * Returns the value of a tick counter, such as jiffies. In a poll it advances with the time that has passed.
 * The device cannot divide, so the ticks in a nanosecond are a binary fraction, rounded up.
 */
grt_value grt_ticks(grt_value counter, grt_type type, grt_word per_second)
{
	grt_word rate = ((per_second << TICK_FRACTION_BITS) + NS_PER_SECOND - 1) / NS_PER_SECOND;
	grt_value ticks;

	if (!grt_exploring)
		return counter;
	loop.uses_clock = 1;
	path.elapsed_ns += NS_PER_TICK_READ;
	ticks = grt_apply(loop.site, 64, GRT_MUL, elapsed_plus(0), grt_concrete(rate));
	ticks = grt_apply(loop.site, 64, GRT_SHR, ticks, grt_concrete(TICK_FRACTION_BITS));
	return grt_apply(loop.site, type, GRT_ADD, ticks, counter);
}

/* Returns which way the current path goes at a symbolic condition. A new branch is first taken. */
_Bool grt_poll_branch(grt_value condition)
{
	for (unsigned int depth = 0; depth < path.depth; depth++)
		if (path.decisions[depth].condition == condition.tag)
			return path.decisions[depth].taken;
	if (path.depth >= path.shared) {
		if (path.depth == MAX_DECISIONS)
			grt_abandon_poll();
		path.decisions[path.depth].condition = condition.tag;
		path.decisions[path.depth].taken = 1;
		add_word(STEP_BRANCH);
		add_value(condition);
	}
	return path.decisions[path.depth++].taken;
}

/* Returns whether the last decision on the current path has tested the time that has passed. */
static _Bool clock_has_decided(void)
{
	grt_word words[MAX_ENCODED_WORDS], *end;

	if (!path.depth)
		return 0;
	end = grt_encode(words, (grt_value){ .tag = path.decisions[path.depth - 1].condition });
	for (const grt_word *node = words + 1; node < end; node += *node < LEAF_CONSTANT ? 1 : 2)
		if (*node == LEAF_LOOP_SLOT && node[1] == loop.count + ELAPSED_NS)
			return 1;
	return 0;
}

/* Every path ends with the next value of every variable. The bridge drops those that are not needed. */
static void add_ending(int exit)
{
	if (exit != GRT_REPEAT && clock_has_decided())
		exit += TIMED_OUT;
	add_word(exit == GRT_REPEAT ? STEP_REPEAT : STEP_LEAVE);
	for (unsigned int index = 0; index < loop.count; index++)
		add_value(*loop.variables[index].value);
	add_value(elapsed_plus(0));
	add_value(exit == GRT_REPEAT ? grt_loop_slot(loop.count + EXIT_TAKEN, 32) : grt_concrete(exit));
	if (exit != GRT_REPEAT) {
		loop.several_exits |= loop.exit != GRT_REPEAT && loop.exit != exit;
		loop.exit = exit;
	}
}

/* Sends the finished description, makes the variables stand for its results, and returns the exit taken. */
static int offload(void)
{
	grt_word slots[GRT_MAX_LOOP_VARIABLES + OWN_VARIABLES];
	int exit = loop.exit;

	if (!loop.reads || loop.exit == GRT_REPEAT)
		grt_abandon_poll();
	/* `slots` tells the bridge which variables are needed, and comes back with their slot numbers. */
	for (unsigned int index = 0; index < loop.count; index++)
		slots[index] = 1;
	slots[loop.count + ELAPSED_NS] = loop.uses_clock;
	slots[loop.count + EXIT_TAKEN] = loop.several_exits;
	grt_exploring = 0;
	grt_ask_poll(loop.site, loop.description, loop.end, slots);
	for (unsigned int index = 0; index < loop.count; index++)
		*loop.variables[index].value = grt_slot(slots[index], loop.variables[index].type);
	if (loop.several_exits)
		exit = grt_force(loop.site, grt_slot(slots[loop.count + EXIT_TAKEN], 32));
	if (exit < TIMED_OUT)
		return exit;
	host_clock_skip(grt_force(loop.site, grt_slot(slots[loop.count + ELAPSED_NS], 64)));
	return exit - TIMED_OUT;
}

/* Ends a path and jumps back to explore the next. After the last, returns the exit that the loop takes. */
int grt_end_path(int exit)
{
	if (exit == GRT_REPEAT && back_off.count)
		learn_back_off();
	add_ending(exit);
	while (path.depth && !path.decisions[path.depth - 1].taken)
		path.depth--;
	if (!path.depth)
		return offload();
	if (++loop.paths == (back_off.count ? MAX_PATHS_WITH_BACK_OFF : MAX_PATHS))
		grt_abandon_poll();
	path.decisions[path.depth - 1].taken = 0;
	start_path(path.depth);
	grt_longjmp(grt_iteration_start, 1);
}
