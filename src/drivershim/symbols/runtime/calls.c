/*
 * Passes symbolic integers to and from a rewritten driver's functions.
 *
 * An integer's tag, which names the expression that it stands for, travels in the variables below, so
 * function signatures stay as they are. The caller names the function that the tags are meant for. A
 * function that the kernel called finds no tags, and forces its result to a number. Threads switch only
 * inside kernel calls, and no such call lies between storing tags here and taking them.
 *
 * Rewritten functions are numbered from 1, and 0 stands for any other.
 */

enum { MAX_TAGGED_ARGUMENTS = 16 };

static unsigned int expected_callee;
static grt_tag argument_tags[MAX_TAGGED_ARGUMENTS], result_tag;

/* Each unit adds its functions to this section. The empty entry makes sure that it exists. */
static struct grt_function no_function __attribute__((section("grt_functions"), used, aligned(16)));
extern struct grt_function __start_grt_functions[] __attribute__((visibility("hidden")));
extern struct grt_function __stop_grt_functions[] __attribute__((visibility("hidden")));

/* Returns the number of the function that a pointer points to. */
unsigned int grt_function_at(const void *address)
{
	for (const struct grt_function *entry = __start_grt_functions; entry < __stop_grt_functions; entry++)
		if (entry->address == address)
			return entry->number;
	return 0;
}

grt_value grt_pass(grt_site site, unsigned int callee, unsigned int position, grt_value value)
{
	if (!callee || position >= MAX_TAGGED_ARGUMENTS)
		return grt_concrete(grt_force(site, value));
	argument_tags[position] = value.tag;
	return value;
}

/* Announces a call. A callee that was not rewritten may read any memory, so no symbol may stay there. */
void grt_call(grt_site site, unsigned int callee)
{
	if (!callee) {
		grt_settle_all(site);
		grt_barrier(site);
	}
	expected_callee = callee;
}

/* Returns whether the caller was rewritten too, and so has left tags for this function. */
_Bool grt_enter(unsigned int function)
{
	_Bool tagged = expected_callee == function;

	expected_callee = 0;
	return tagged;
}

grt_value grt_parameter(_Bool tagged, unsigned int position, grt_word word)
{
	grt_value value = { .word = word };

	if (position < MAX_TAGGED_ARGUMENTS) {
		value.tag = tagged ? argument_tags[position] : 0;
		argument_tags[position] = 0;
	}
	return value;
}

grt_word grt_return(grt_site site, _Bool tagged, grt_value value)
{
	if (!tagged)
		return grt_force(site, value);
	result_tag = value.tag;
	return value.word;
}

grt_value grt_result(grt_word word)
{
	grt_value value = { word, result_tag };

	result_tag = 0;
	return value;
}
