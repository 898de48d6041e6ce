#pragma once

#define __pick(order, a, b)                          \
	({                                           \
		__typeof__((a) + 0) __first = (a);   \
		__typeof__((b) + 0) __second = (b);  \
		__first order __second ? __first : __second; \
	})

#define min(a, b) __pick(<, a, b)
#define max(a, b) __pick(>, a, b)
#define min_t(type, a, b) ((type)min((type)(a), (type)(b)))
#define max_t(type, a, b) ((type)max((type)(a), (type)(b)))
#define clamp(value, least, most) min(max(value, least), most)

#define min_not_zero(a, b)                                        \
	({                                                        \
		__typeof__((a) + 0) __one = (a), __other = (b);   \
		__one && __other ? min(__one, __other) : __one | __other; \
	})
