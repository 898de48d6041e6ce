#pragma once

#include <linux/list.h>

/* Hands out ranges of numbers, such as the pages of an address space. */
struct drm_mm_node {
	struct list_head link;
	u64 start, size;
};

struct drm_mm {
	struct list_head nodes; /* in order of `start` */
	u64 start, end;
	/* May shrink a hole that a node of this colour is about to be tried in. */
	void (*color_adjust)(const struct drm_mm_node *node, unsigned long color, u64 *start, u64 *end);
};

void drm_mm_init(struct drm_mm *mm, u64 start, u64 size);
void drm_mm_takedown(struct drm_mm *mm);

/* First fit. `alignment` is a power of two. */
int drm_mm_insert_node_generic(struct drm_mm *mm, struct drm_mm_node *node, u64 size, u64 alignment,
			       unsigned long color);

#define drm_mm_remove_node(node) list_del(&(node)->link)
#define drm_mm_for_each_node(node, mm) list_for_each_entry(node, &(mm)->nodes, link)
