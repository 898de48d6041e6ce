#pragma once

/* What a driver's own uapi header expects of DRM's. */
#include <linux/ioctl.h>
#include <linux/types.h>
