#pragma once

#define likely(condition) (!!(condition))
#define unlikely(condition) (!!(condition))

/* As a statement it does nothing. A macro would break the attribute of the same name. */
enum { fallthrough };

#define __stringify_as_is(...) #__VA_ARGS__
#define __stringify(...) __stringify_as_is(__VA_ARGS__)

/* An option is on if -D defines it. This is for C's conditions, and not for #if. */
#define IS_ENABLED(option) (__stringify(option)[0] == '1')

#define __force
#define __init
#define __exit
#define __exit_p(function) (function)
#define __must_check
#define __maybe_unused __attribute__((__unused__))
#define __packed __attribute__((__packed__))
#ifndef __always_inline
#define __always_inline inline
#endif

#define READ_ONCE(place) (*(const volatile __typeof__(place) *)&(place))
#define WRITE_ONCE(place, value) ((void)(*(volatile __typeof__(place) *)&(place) = (value)))

/* There is one CPU, and register accesses keep their order. */
#define barrier() ((void)0)
#define mb() barrier()
#define rmb() barrier()
#define wmb() barrier()

static inline void cpu_relax(void)
{
}
