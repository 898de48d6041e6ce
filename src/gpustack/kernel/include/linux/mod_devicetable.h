#pragma once

#include <linux/of.h>
