/* Spinlocks and mutexes. What would hang a real kernel is a panic here. */
#include <linux/mutex.h>
#include <linux/spinlock.h>

#include "internal.h"

void spin_lock_init(spinlock_t *lock)
{
	lock->held = false;
}

void spin_lock(spinlock_t *lock)
{
	/* No thread can block while it holds one, so the holder is this thread. */
	if (lock->held)
		panic("deadlock: a spinlock is taken twice");
	lock->held = true;
	current->spinlocks++;
}

void spin_unlock(spinlock_t *lock)
{
	if (!lock->held)
		panic("a spinlock that is not held is released");
	lock->held = false;
	current->spinlocks--;
}

unsigned long _spin_lock_irqsave(spinlock_t *lock)
{
	spin_lock(lock);
	return 0;
}

void spin_unlock_irqrestore(spinlock_t *lock, unsigned long flags)
{
	spin_unlock(lock);
}

void mutex_init(struct mutex *lock)
{
	*lock = (struct mutex){ NULL };
}

void mutex_lock(struct mutex *lock)
{
	might_sleep();
	if (lock->owner == current)
		panic("deadlock: a mutex is taken twice");
	while (lock->owner)
		__wait_sleep(&lock->waiters, MAX_SCHEDULE_TIMEOUT);
	lock->owner = current;
}

void mutex_unlock(struct mutex *lock)
{
	if (lock->owner != current)
		panic("a mutex is released by a thread that does not hold it");
	lock->owner = NULL;
	wake_up(&lock->waiters);
}
