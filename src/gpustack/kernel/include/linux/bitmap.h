#pragma once

#include <linux/bitops.h>

#define bitmap_from_u64(words, value) ((void)((words)[0] = (value)))
