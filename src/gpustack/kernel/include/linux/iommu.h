#pragma once

#include <linux/bits.h>

#define IOMMU_READ BIT(0)
#define IOMMU_WRITE BIT(1)
#define IOMMU_NOEXEC BIT(3)

struct iommu_iotlb_gather;
