/* Sends each distinct stack to Python once. */

#include "shared.h"
#include "core/events.c"
#include "stacks/unwind.c"

BPF_TABLE("lru_hash", u64, u8, known_stacks, 32768);

/* Returns the stack's id, or 0 if it could not be sent. */
static __always_inline u64 publish_once(struct walk *walk)
{
    u64 id = walk->stack.id;
    u8 yes = 1;

    if (!known_stacks.lookup(&id)) {
        if (!publish_stack(walk)) {
            COUNT_DROP(dropped_stacks);
            return 0;
        }
        known_stacks.update(&id, &yes);
    }
    return id;
}
