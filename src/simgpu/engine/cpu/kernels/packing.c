/* Lays filters out in panels, as `gpuspec.packing` defines. */
#include "kernels.h"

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

static void transform_channel(const struct packing *p, const float *from, int64_t filters, float *to)
{
	int64_t side = p->panels.tile + 2;
	float taps[3][3][PANEL];
	pack_panel(taps[0][0], from, 9, p->tap_step, filters, p->filter_step);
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

static void packing_task(const void *argument, int64_t task, struct worker *worker)
{
	(void)worker;
	const struct packing *p = argument;
	const struct panels *panels = &p->panels;
	int64_t each = pieces(panels->filters, PANEL), group = task / each, first = task % each * PANEL;
	int64_t filters = least(PANEL, panels->filters - first);
	const float *from = p->data + (group * panels->filters + first) * p->filter_step;
	float *to = panels->data + group * panels->group_step + task % each * panels->panel_step;
	if (panels->tile)
		for (int64_t channel = 0; channel < p->channels; channel++)
			transform_channel(p, from + channel * p->channel_step, filters, to + channel * PANEL);
	else
		for (int64_t tap = 0; tap < p->taps; tap++)
			pack_panel(to + tap * p->channels * PANEL, from + tap * p->tap_step, p->channels,
				   p->channel_step, filters, p->filter_step);
}

bool run_packing(struct engine *engine, const struct job *job)
{
	const struct packing *p = job->head;
	int64_t tasks = p->panels.groups * pieces(p->panels.filters, PANEL);
	return run_tasks(engine, workers_for(engine, (double)tasks * p->channels * p->taps * PANEL), packing_task, p,
			 tasks, 0);
}
