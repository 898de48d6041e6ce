#pragma once

/* Memory is never reclaimed. */
struct shrinker {
};
