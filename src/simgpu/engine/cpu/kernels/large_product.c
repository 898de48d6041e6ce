/* The MatrixProduct of two large matrices of floats, neither of which was packed ahead. Training has these,
 * since its weights change, and their gradients sum over all the tokens of a batch. `b` may have 16 bits,
 * as frozen embeddings do, and then stays narrow.
 *
 * product.c takes the whole depth at once, so a deep product leaves it room for few rows, and it packs `b` again
 * for each of those blocks. Here a task holds the sums of a large tile, and goes through the depth in multiply.c's
 * own chunks. Each element is then packed once for hundreds of uses, and the sums are added in the same order. */
#include "kernels.h"

enum { TILE_ROWS = 768, TILE_COLUMNS = 768, MIN_ROWS = 96, MIN_DEPTH = 128 };

struct plan {
	const struct product *product;
	const struct epilogue *epilogue;
	struct tiling tiling;
	int64_t chunk;
};

bool is_large_product(const struct job *job)
{
	const struct product *p = job->main_op;
	return !p->packed && p->a_type == WORD && p->height >= MIN_ROWS && p->depth >= MIN_DEPTH;
}

/* Packs a chunk of b. Where its rows are dense, they are read from end to end, which a prefetcher follows. */
INLINE void pack_panels(char *panels, const char *b, const struct product *p, int64_t depth, int64_t columns,
			const int size)
{
	int64_t whole = p->b_column_step == 1 ? columns / PANEL * PANEL : 0;
	for (int64_t k = 0; k < depth; k++)
		for (int64_t i = 0; i < whole; i += PANEL)
			memcpy(panels + (i * depth + k * PANEL) * size, b + (k * p->b_depth_step + i) * size,
			       PANEL * size);
	for (int64_t i = whole; i < columns; i += PANEL)
		pack_panel_as(p->b_type, panels + i * depth * size, b + i * p->b_column_step * size, depth,
			      p->b_depth_step, min_of(PANEL, columns - i), p->b_column_step);
}

static void tile_task(const void *argument, int64_t number, struct worker *worker)
{
	const struct plan *plan = argument;
	const struct product *p = plan->product;
	struct product_part part = product_part(p, plan->epilogue, &plan->tiling, number);
	int64_t width = round_up(part.columns, STRIP);
	/* The sums lie strip after strip, in the order in which they are visited. */
	float *sums = worker->scratch, *panels = sums + part.rows * width, *rows = panels + plan->chunk * width;
	for (int64_t k = 0; k < p->depth; k += plan->chunk) {
		int64_t depth = min_of(plan->chunk, p->depth - k);
		pack_rows(rows, (const float *)part.a + k * p->a_depth_step, part.rows, p->a_row_step, depth,
			  p->a_depth_step);
		const void *b = float_at(part.b, p->b_type, k * p->b_depth_step);
		if (p->b_type == WORD)
			pack_panels((char *)panels, b, p, depth, part.columns, sizeof(float));
		else
			pack_panels((char *)panels, b, p, depth, part.columns, sizeof(half));
		for (int64_t i = 0; i < part.columns; i += STRIP) {
			struct factors f = {.a = rows, .a_step = depth, .panel_step = depth * PANEL,
					    .rows = part.rows, .depth = depth,
					    .columns = min_of(STRIP, part.columns - i), .accumulates = k};
			set_panels(&f, float_at(panels, p->b_type, i * depth), p->b_type);
			float *strip = sums + i * part.rows;
			multiply(f, strip, STRIP);
			if (k + depth == p->depth)
				run_epilogue(plan->epilogue, worker,
					     (struct block){strip, STRIP, part.row, f.rows, part.column + i, f.columns});
		}
	}
}

bool run_large_product(struct engine *engine, const struct job *job)
{
	const struct product *p = job->main_op;
	int64_t matrices = job->epilogue.rows / p->height, columns = job->epilogue.columns;
	struct plan plan = {p, &job->epilogue, {0}, depth_chunk(p->depth)};
	struct tiling *t = &plan.tiling;
	t->workers = workers_for(engine, (double)job->epilogue.rows * p->depth * columns / (2 * LANES));
	int64_t down = ceil_div(p->height, TILE_ROWS), across = ceil_div(columns, TILE_COLUMNS);
	/* The longer side is cut further until the workers have equal shares. */
	while (matrices * down * across % t->workers && matrices * down * across < 8 * t->workers)
		++*(p->height / down >= columns / across ? &down : &across);
	t->rows = ceil_div(p->height, down), t->row_blocks = ceil_div(p->height, t->rows);
	t->columns = round_up(ceil_div(columns, across), STRIP), t->column_blocks = ceil_div(columns, t->columns);
	return run_tasks(engine, t->workers, tile_task, &plan, matrices * t->row_blocks * t->column_blocks,
			 t->rows * t->columns + plan.chunk * (t->rows + t->columns));
}
