#pragma once

#include <linux/module.h>
