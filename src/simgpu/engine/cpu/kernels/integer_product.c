#include "kernels.h"

bool run_integer_product(struct engine *engine, const struct job *job)
{
	(void)engine, (void)job;
	return false;
}
