/* DRM's range allocator (drm_mm), with which a driver hands out GPU addresses. */
#include <drm/drm_mm.h>

void drm_mm_init(struct drm_mm *mm, u64 start, u64 size)
{
	*mm = (struct drm_mm){ .start = start, .end = start + size };
	INIT_LIST_HEAD(&mm->nodes);
}

void drm_mm_takedown(struct drm_mm *mm)
{
	WARN_ON(!list_empty(&mm->nodes));
}

static struct drm_mm_node *node_at(struct drm_mm *mm, struct list_head *link)
{
	return link == &mm->nodes ? NULL : list_entry(link, struct drm_mm_node, link);
}

int drm_mm_insert_node_generic(struct drm_mm *mm, struct drm_mm_node *node, u64 size, u64 alignment,
			       unsigned long color)
{
	struct list_head *link = &mm->nodes;

	do {
		struct drm_mm_node *below = node_at(mm, link), *above = node_at(mm, link->next);
		u64 start = below ? below->start + below->size : mm->start;
		u64 end = above ? above->start : mm->end;

		if (mm->color_adjust)
			mm->color_adjust(below, color, &start, &end);
		start = ALIGN(start, alignment);
		if (start < end && size <= end - start) {
			node->start = start;
			node->size = size;
			list_add(&node->link, link);
			return 0;
		}
		link = link->next;
	} while (link != &mm->nodes);
	return -ENOSPC;
}
