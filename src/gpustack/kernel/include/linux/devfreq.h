#pragma once

/* The clock rate is fixed, so a governor has nothing to keep. */
struct devfreq_simple_ondemand_data {
};
