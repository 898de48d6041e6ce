/* Runs the cpu engine's jobs for a Python that cannot load the library, as it is for another processor.
 *
 * A request is a size, and an image of that many bytes which starts with a job. The image's pointers take it
 * to lie at BASE. The reply is the image after the job has run. */
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>

void *engine_create(int64_t threads);
bool engine_run(void *engine, void *const *jobs, int64_t count);

int main(void)
{
	void *engine = engine_create(3), *image = (void *)BASE;
	for (uint64_t size; fread(&size, sizeof size, 1, stdin); munmap(image, size))
		if (mmap(image, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != image ||
		    !fread(image, size, 1, stdin) || !engine_run(engine, &image, 1) ||
		    !fwrite(image, size, 1, stdout) || fflush(stdout))
			return 1;
	return 0;
}
