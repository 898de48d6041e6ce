#pragma once

/* The supplies are fixed, so drivers can only point at these. */
struct regulator;
struct regulator_bulk_data;
