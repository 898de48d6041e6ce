#pragma once

#include <linux/dma-mapping.h>
#include <linux/fs.h>
#include <linux/list.h>
#include <linux/mutex.h>
#include <linux/shrinker.h>

struct drm_file;

struct drm_device {
	struct device *dev;
	void *dev_private;
};
