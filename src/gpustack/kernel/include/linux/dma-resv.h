#pragma once

#include <linux/dma-fence.h>

/* Jobs run one at a time and in order, so a buffer need not remember who uses it. */
struct dma_resv;
struct ww_acquire_ctx {
};

enum dma_resv_usage { DMA_RESV_USAGE_WRITE };

#define dma_resv_reserve_fences(resv, count) 0
#define dma_resv_add_fence(resv, fence, usage) ((void)(fence))
