/* The Pack main op, which lays filters out for multiply.c. It normally runs once, when a model is loaded.
 * `gpuspec.filter_packing` defines the layout, and `struct panels` in job.h summarises it.
 *
 * A task writes one panel: PANEL (16) filters, interleaved so that the filter's number is the fastest axis,
 * with zeros for those that are missing from the last. For Winograd's method, each 3 x 3 filter g is first
 * replaced by G g G', with one filter in each lane. If the original taps are kept too, a filter that holds an
 * outlier is marked by a NaN as its first element, which makes winograd.c convolve that panel directly. */
#include "kernels.h"

/* Sixteen bytes, which every processor can shuffle. */
typedef float four_floats __attribute__((vector_size(16), aligned(4), may_alias));
typedef half eight_halves __attribute__((vector_size(16), aligned(2), may_alias));

#ifdef __clang__
#define SHUFFLE(a, b, index, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, index, ...) __builtin_shuffle(a, b, (index __attribute__((vector_size(16)))){__VA_ARGS__})
#endif

/* These two transpose a square, from rows that are `step` apart into a panel or other rows. Each round
 * interleaves the first half of the rows with the second. */
INLINE void transpose_floats(float *to, int64_t to_step, const float *from, int64_t step)
{
	four_floats rows[4], mixed[4];
	UNROLLED for (int i = 0; i < 4; i++)
		rows[i] = *(const four_floats *)(from + i * step);
	UNROLLED for (int round = 0; round < 2; round++) {
		UNROLLED for (int i = 0; i < 2; i++) {
			mixed[2 * i] = SHUFFLE(rows[i], rows[i + 2], int32_t, 0, 4, 1, 5);
			mixed[2 * i + 1] = SHUFFLE(rows[i], rows[i + 2], int32_t, 2, 6, 3, 7);
		}
		UNROLLED for (int i = 0; i < 4; i++)
			rows[i] = mixed[i];
	}
	UNROLLED for (int i = 0; i < 4; i++)
		*(four_floats *)(to + i * to_step) = rows[i];
}

INLINE void transpose_halves(half *to, const half *from, int64_t step)
{
	eight_halves rows[8], mixed[8];
	UNROLLED for (int i = 0; i < 8; i++)
		rows[i] = *(const eight_halves *)(from + i * step);
	UNROLLED for (int round = 0; round < 3; round++) {
		UNROLLED for (int i = 0; i < 4; i++) {
			mixed[2 * i] = SHUFFLE(rows[i], rows[i + 4], half, 0, 8, 1, 9, 2, 10, 3, 11);
			mixed[2 * i + 1] = SHUFFLE(rows[i], rows[i + 4], half, 4, 12, 5, 13, 6, 14, 7, 15);
		}
		UNROLLED for (int i = 0; i < 8; i++)
			rows[i] = mixed[i];
	}
	UNROLLED for (int i = 0; i < 8; i++)
		*(eight_halves *)(to + i * PANEL) = rows[i];
}

INLINE void pack_items(char *panel, const char *from, int64_t depth, int64_t depth_step, int64_t filters,
		       int64_t filter_step, const int size)
{
	const int side = 16 / size;
	int64_t k = 0;
	if (filters < PANEL)
		memset(panel, 0, depth * PANEL * size);
	else if (filter_step == 1)
		for (; k < depth; k++) {
			char line[PANEL * sizeof(float)]; /* A hostile shader's operands may overlap its result. */
			memcpy(line, from + k * depth_step * size, PANEL * size);
			memcpy(panel + k * PANEL * size, line, PANEL * size);
		}
	else if (depth_step == 1)
		for (; k + side <= depth; k += side)
			UNROLLED for (int j = 0; j < PANEL; j += side) {
				void *to = panel + (k * PANEL + j) * size;
				const void *square = from + (k + j * filter_step) * size;
				if (size == sizeof(float))
					transpose_floats(to, PANEL, square, filter_step);
				else
					transpose_halves(to, square, filter_step);
			}
#define COPY(j) memmove(panel + (k * PANEL + j) * size, from + (k * depth_step + j * filter_step) * size, size)
	for (; k < depth; k++)
		if (filters == PANEL)
			UNROLLED for (int j = 0; j < PANEL; j++)
				COPY(j);
		else
			for (int j = 0; j < filters; j++)
				COPY(j);
}

/* Copies a strided matrix into a dense [rows][depth]. A transposed one is read a few lines at a time. */
void pack_rows(float *to, const float *from, int64_t rows, int64_t row_step, int64_t depth, int64_t depth_step)
{
	bool is_transposed = row_step == 1 && depth_step != 1;
	int64_t square_rows = is_transposed ? rows / 4 * 4 : 0, square_depth = depth / 4 * 4;
	for (int64_t start = 0; start < square_depth; start += PANEL)
		for (int64_t row = 0; row < square_rows; row += 4)
			for (int64_t k = start; k < min_of(start + PANEL, square_depth); k += 4)
				transpose_floats(to + row * depth + k, depth, from + k * depth_step + row, depth_step);
	for (int64_t row = 0; row < rows; row++) {
		int64_t k = row < square_rows ? square_depth : 0;
		copy_floats(to + row * depth + k, from + row * row_step + k * depth_step, depth_step, depth - k);
	}
}

/* Copies up to PANEL strided filters of `depth` weights into a dense [depth][PANEL], padded with zeros. */
void pack_panel(float *panel, const float *from, int64_t depth, int64_t depth_step, int64_t filters,
		int64_t filter_step)
{
	pack_items((char *)panel, (const char *)from, depth, depth_step, filters, filter_step, sizeof(float));
}

/* Does the same for weights of any width, which they keep. */
void pack_panel_as(int64_t type, void *panel, const void *from, int64_t depth, int64_t depth_step, int64_t filters,
		   int64_t filter_step)
{
	if (type == WORD)
		pack_panel(panel, from, depth, depth_step, filters, filter_step);
	else
		pack_items(panel, from, depth, depth_step, filters, filter_step, sizeof(half));
}

/* The limits of `gpuspec.filter_packing`. */
#define ORDINARY_WEIGHT 32.f
#define HUGE_WEIGHT 0x1p48f
#define OUTLIER_RATIO 256.f

/* Returns where one of the nine original taps lies in a transformed panel. */
INLINE float *kept_taps(const struct panels *panels, float *panel, int64_t tap)
{
	return panel + ((panels->tile + 2) * (panels->tile + 2) + tap) * panels->position_step;
}

/* Returns whether a filter's largest magnitude, `peak`, is an outlier. `filter` points at its lane of a
 * panel. */
static bool has_outlier(const struct packing *p, float *filter, float peak)
{
	if (peak <= ORDINARY_WEIGHT)
		return false;
	if (!(peak <= HUGE_WEIGHT))
		return true;
	int64_t nonzero = 0, far_smaller = 0;
	for (int tap = 0; tap < 9; tap++)
		for (int64_t channel = 0; channel < p->channels; channel++) {
			float size = __builtin_fabsf(kept_taps(&p->panels, filter, tap)[channel * PANEL]);
			nonzero += size > 0;
			far_smaller += size > 0 && size * OUTLIER_RATIO < peak;
		}
	return 2 * far_smaller > nonzero;
}

/* Transforms one channel of a panel's filters, and updates each filter's largest magnitude in `peaks`. */
static void transform_channel(const struct packing *p, const float *from, int64_t filters, float *to, float *peaks)
{
	int64_t side = p->panels.tile + 2;
	float taps[3][3][PANEL];
	pack_panel(taps[0][0], from, 9, p->tap_step, filters, p->filter_step);
	if (p->panels.keeps_taps)
		for (int lane = 0; lane < PANEL; lane += LANES) {
			vec peak = load(peaks + lane);
			UNROLLED for (int tap = 0; tap < 9; tap++) {
				vec weights = load(taps[tap / 3][tap % 3] + lane);
				store(kept_taps(&p->panels, to, tap) + lane, weights);
				peak = nan_max((vec)((ivec)weights & INT32_MAX), peak);
			}
			store(peaks + lane, peak);
		}
	for (int64_t i = 0; i < side; i++)
		for (int lane = 0; lane < PANEL; lane += LANES) {
			const float *left = p->transform[i];
			vec partial[3];
			UNROLLED for (int x = 0; x < 3; x++)
				partial[x] = left[0] * load(taps[0][x] + lane) + left[1] * load(taps[1][x] + lane) +
					     left[2] * load(taps[2][x] + lane);
			for (int64_t j = 0; j < side; j++) {
				const float *right = p->transform[j];
				store(to + (i * side + j) * p->panels.position_step + lane,
				      right[0] * partial[0] + right[1] * partial[1] + right[2] * partial[2]);
			}
		}
}

static void transform_panel(const struct packing *p, const float *from, int64_t filters, float *to)
{
	float peaks[PANEL] = {0};
	for (int64_t channel = 0; channel < p->channels; channel++)
		transform_channel(p, from + channel * p->channel_step, filters, to + channel * PANEL, peaks);
	for (int64_t filter = 0; p->panels.keeps_taps && filter < filters; filter++)
		if (has_outlier(p, to + filter, peaks[filter]))
			to[filter] = __builtin_nanf("");
}

static void packing_task(const void *argument, int64_t task, struct worker *worker)
{
	(void)worker;
	const struct packing *p = argument;
	const struct panels *panels = &p->panels;
	int64_t group_panels = ceil_div(panels->filters, PANEL), group = task / group_panels,
		first = task % group_panels * PANEL;
	int64_t filters = min_of(PANEL, panels->filters - first);
	int64_t type = panels->type, size = float_size(type);
	const void *from = float_at(p->data, type, (group * panels->filters + first) * p->filter_step);
	void *to = (char *)panels->data + (group * panels->group_step + task % group_panels * panels->panel_step) * size;
	if (panels->tile)
		transform_panel(p, from, filters, to);
	else
		for (int64_t tap = 0; tap < p->taps; tap++)
			pack_panel_as(type, (char *)to + tap * p->channels * PANEL * size,
				      float_at(from, type, tap * p->tap_step), p->channels, p->channel_step, filters,
				      p->filter_step);
}

bool run_packing(struct engine *engine, const struct job *job)
{
	const struct packing *p = job->main_op;
	int64_t tasks = p->panels.groups * ceil_div(p->panels.filters, PANEL);
	return run_tasks(engine, workers_for(engine, (double)tasks * p->channels * p->taps * PANEL), packing_task, p,
			 tasks, 0);
}
