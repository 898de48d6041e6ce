/*
 * Powers the GPU up with two state machines: one for the L2 cache and the tiler, one for the shader cores.
 * A step reads the hardware and advances by at most one state. An update repeats steps until neither
 * machine moves, and the interrupt that ends a power change triggers the next update.
 */
#include "mali.h"

#define POWER_TIMEOUT_MS 500

/* Starts those of `cores` that are off. Nothing is written to a half of the bitmap that has none. */
static void power_on(struct mali_device *mali, u32 ready_reg, u32 power_reg, u64 cores)
{
	u64 missing = cores & ~mali_read64(mali, ready_reg);

	if (lower_32_bits(missing))
		mali_write(mali, power_reg, lower_32_bits(missing));
	if (upper_32_bits(missing))
		mali_write(mali, power_reg + 4, upper_32_bits(missing));
}

static enum mali_power_state l2_step(struct mali_device *mali)
{
	const struct mali_features *features = &mali->features;
	u64 l2_changing = mali_read64(mali, L2_PWRTRANS);
	u64 l2_ready = mali_read64(mali, L2_READY);
	u64 tiler_changing = mali_read64(mali, TILER_PWRTRANS);
	u64 tiler_ready = mali_read64(mali, TILER_READY);
	bool steady = !(l2_changing | tiler_changing);
	bool up = steady && l2_ready == features->l2_present && tiler_ready == features->tiler_present;

	switch (mali->power.l2) {
	case POWER_OFF:
		if (!mali->power.l2_wanted || !steady)
			return POWER_OFF;
		power_on(mali, TILER_READY, TILER_PWRON, features->tiler_present); /* the L2 follows */
		return POWER_RISING;
	case POWER_RISING:
		return up ? POWER_RISEN : POWER_RISING;
	case POWER_RISEN: /* the cores depend on the L2, so it must be seen up twice before they start */
	case POWER_ON:
		return up ? POWER_ON : POWER_LOST;
	default:
		return POWER_LOST;
	}
}

static enum mali_power_state shader_step(struct mali_device *mali)
{
	u64 changing = mali_read64(mali, SHADER_PWRTRANS);
	u64 ready = mali_read64(mali, SHADER_READY);
	bool up = !changing && ready == mali->features.shader_present;

	switch (mali->power.shaders) {
	case POWER_OFF:
		return mali->power.shaders_wanted && mali->power.l2 == POWER_ON ? POWER_PREPARING : POWER_OFF;
	case POWER_PREPARING:
		if (changing)
			return POWER_PREPARING;
		power_on(mali, SHADER_READY, SHADER_PWRON, mali->features.shader_present);
		return POWER_RISING;
	case POWER_RISING:
		return up ? POWER_ON : POWER_RISING;
	case POWER_ON:
		return up ? POWER_ON : POWER_LOST;
	default:
		return POWER_LOST;
	}
}

static bool is_as_wanted(const struct mali_power *power)
{
	return power->l2 == (power->l2_wanted ? POWER_ON : POWER_OFF) &&
	       power->shaders == (power->shaders_wanted ? POWER_ON : POWER_OFF);
}

void mali_power_update_locked(struct mali_device *mali)
{
	struct mali_power *power = &mali->power;
	enum mali_power_state before;

	do {
		before = power->l2;
		power->l2 = l2_step(mali);
	} while (power->l2 != before);
	do {
		before = power->shaders;
		power->shaders = shader_step(mali);
	} while (power->shaders != before);

	if (is_as_wanted(power)) {
		power->l2_ready = mali_read64(mali, L2_READY);
		power->shader_ready = mali_read64(mali, SHADER_READY);
		power->tiler_ready = mali_read64(mali, TILER_READY);
	}
}

/* Starts any power change that is due, so that it can proceed while the caller prepares its work. */
void mali_power_update(struct mali_device *mali)
{
	unsigned long flags;

	spin_lock_irqsave(&mali->hw_lock, flags);
	mali_power_update_locked(mali);
	spin_unlock_irqrestore(&mali->hw_lock, flags);
}

/* Waits until the power is as wanted. This is the last check before the hardware is used. */
int mali_power_wait(struct mali_device *mali)
{
	struct mali_power *power = &mali->power;

	mali_power_update(mali);
	if (wait_event_timeout(mali->events, is_as_wanted(power), msecs_to_jiffies(POWER_TIMEOUT_MS)))
		return 0;
	dev_err(mali->dev, "the GPU has no power; last reported ready: L2 %#llx, cores %#llx, tiler %#llx\n",
		power->l2_ready, power->shader_ready, power->tiler_ready);
	return -EIO;
}

/* Powers the GPU up after a reset, which leaves everything off. */
int mali_power_up(struct mali_device *mali)
{
	struct mali_power *power = &mali->power;

	power->l2 = POWER_OFF;
	power->shaders = POWER_OFF;
	power->l2_wanted = false;
	power->shaders_wanted = false;
	mali_power_update(mali);

	power->shaders_wanted = true;
	mali_power_update(mali);
	power->l2_wanted = true;
	return mali_power_wait(mali);
}
