#pragma once

#include <linux/platform_device.h>
