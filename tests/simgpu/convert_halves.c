/* Usage: convert_halves widen|narrow float16|bfloat16 COUNT. It converts standard input to standard output. */
#include <stdio.h>
#include <stdlib.h>

#include "halves.c"

int main(int argc, char **argv)
{
	if (argc != 4)
		return 2;
	size_t count = atol(argv[3]);
	int64_t type = strcmp(argv[2], "float16") ? BFLOAT : HALF;
	float *floats = malloc(count * sizeof *floats);
	half *halves = malloc(count * sizeof *halves);
	if (!strcmp(argv[1], "widen")) {
		widen_halves(floats, halves, type, 1, fread(halves, sizeof *halves, count, stdin));
		return fwrite(floats, sizeof *floats, count, stdout) != count;
	}
	narrow_floats(halves, floats, type, 1, fread(floats, sizeof *floats, count, stdin));
	return fwrite(halves, sizeof *halves, count, stdout) != count;
}
