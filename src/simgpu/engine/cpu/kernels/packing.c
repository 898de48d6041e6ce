/* The Pack main op, which lays filters out for multiply.c. It normally runs once, when a model is loaded.
 * `gpuspec.filter_packing` defines the layout, and `struct panels` in job.h summarises it.
 *
 * A task writes one panel: PANEL (16) filters, interleaved so that the filter's number is the fastest axis,
 * with zeros for those that are missing from the last. For Winograd's method, each 3 x 3 filter g is first
 * replaced by G g G', with one filter in each lane. If the original taps are kept too, a filter that holds an
 * outlier is marked by a NaN as its first element, which makes winograd.c convolve that panel directly. */
#include "kernels.h"

/* Copies up to PANEL strided filters of `depth` weights into a dense [depth][PANEL], padded with zeros. */
void pack_panel(float *panel, const float *from, int64_t depth, int64_t depth_step, int64_t filters,
		int64_t filter_step)
{
	if (filters < PANEL)
		memset(panel, 0, depth * sizeof(float[PANEL]));
	if (filters == PANEL && filter_step != 1)
		for (int64_t k = 0; k < depth; k++)
			UNROLLED for (int j = 0; j < PANEL; j++)
				panel[k * PANEL + j] = from[k * depth_step + j * filter_step];
	else
		for (int64_t k = 0; k < depth; k++)
			copy_floats(panel + k * PANEL, from + k * depth_step, filter_step, filters);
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
			vec half[3];
			UNROLLED for (int x = 0; x < 3; x++)
				half[x] = left[0] * load(taps[0][x] + lane) + left[1] * load(taps[1][x] + lane) +
					  left[2] * load(taps[2][x] + lane);
			for (int64_t j = 0; j < side; j++) {
				const float *right = p->transform[j];
				store(to + (i * side + j) * p->panels.position_step + lane,
				      right[0] * half[0] + right[1] * half[1] + right[2] * half[2]);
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
	const float *from = p->data + (group * panels->filters + first) * p->filter_step;
	float *to = panels->data + group * panels->group_step + task % group_panels * panels->panel_step;
	if (panels->tile)
		transform_panel(p, from, filters, to);
	else
		for (int64_t tap = 0; tap < p->taps; tap++)
			pack_panel(to + tap * p->channels * PANEL, from + tap * p->tap_step, p->channels,
				   p->channel_step, filters, p->filter_step);
}

bool run_packing(struct engine *engine, const struct job *job)
{
	const struct packing *p = job->main_op;
	int64_t tasks = p->panels.groups * ceil_div(p->panels.filters, PANEL);
	return run_tasks(engine, workers_for(engine, (double)tasks * p->channels * p->taps * PANEL), packing_task, p,
			 tasks, 0);
}
