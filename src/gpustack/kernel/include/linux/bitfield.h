#pragma once

#include <linux/bits.h>

#define FIELD_GET(mask, word) (((word) & (mask)) >> __builtin_ctzll(mask))
#define FIELD_PREP(mask, value) ((__typeof__(mask))(value) << __builtin_ctzll(mask) & (mask))
