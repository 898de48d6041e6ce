#include "kernels.h"

bool run_recurrence(struct engine *engine, const struct job *job)
{
	(void)engine, (void)job;
	return false;
}
