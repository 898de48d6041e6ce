#pragma once

#include <linux/kernel.h>

/* A ring, of which one member stands for the list itself. */
struct list_head {
	struct list_head *next, *prev;
};

#define LIST_HEAD(name) struct list_head name = { &(name), &(name) }

static inline void INIT_LIST_HEAD(struct list_head *ring)
{
	ring->next = ring->prev = ring;
}

static inline void list_add(struct list_head *member, struct list_head *after)
{
	member->prev = after;
	member->next = after->next;
	member->prev->next = member->next->prev = member;
}

static inline void list_del_init(struct list_head *member)
{
	member->prev->next = member->next;
	member->next->prev = member->prev;
	INIT_LIST_HEAD(member);
}

static inline void list_move(struct list_head *member, struct list_head *after)
{
	list_del_init(member);
	list_add(member, after);
}

#define list_add_tail(member, ring) list_add(member, (ring)->prev)
#define list_del(member) list_del_init(member)
#define list_empty(ring) ((ring)->next == (ring))
#define list_entry(link, type, field) container_of(link, type, field)
#define list_first_entry(ring, type, field) list_entry((ring)->next, type, field)

#define __list_owner(link, like, field) list_entry(link, __typeof__(*(like)), field)
#define __list_walk(way, each, ring, field)                                          \
	for ((each) = __list_owner((ring)->way, each, field); &(each)->field != (ring); \
	     (each) = __list_owner((each)->field.way, each, field))

#define list_for_each_entry(each, ring, field) __list_walk(next, each, ring, field)
#define list_for_each_entry_reverse(each, ring, field) __list_walk(prev, each, ring, field)
#define list_for_each_entry_safe(each, ahead, ring, field)                                           \
	for ((each) = __list_owner((ring)->next, each, field);                                       \
	     &(each)->field != (ring) && ((ahead) = __list_owner((each)->field.next, each, field)); \
	     (each) = (ahead))
