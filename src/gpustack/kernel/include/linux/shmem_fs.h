#pragma once

#include <linux/err.h>
#include <linux/fs.h>

struct page;

/* Nothing is paged in on demand: a recording maps all its memory in its set-up. */
#define shmem_read_mapping_page(mapping, index) ((struct page *)ERR_PTR(-ENOMEM))
#define mapping_set_unevictable(mapping) ((void)(mapping))
