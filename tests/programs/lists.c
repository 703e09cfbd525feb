/* Loses 400 doubly linked lists and keeps one. A list has 50 links, with a small and a large block
 * between each two.
 */
#include "harness.h"

struct link {
    struct link *next, *previous;
};

static struct link *volatile kept;

NOINLINE static void *lose_link(void)
{
    return keep(calloc(1, 1000));
}

NOINLINE static void *keep_link(void)
{
    return keep(calloc(1, 1000));
}

NOINLINE static struct link *new_list(void *(*new_link)(void))
{
    struct link *head = NULL;

    for (int i = 0; i < 150; i++) {
        struct link *link = i % 3 == 0 ? new_link() : calloc(1, i % 3 == 1 ? 16 : 1100);

        if ((link->next = head))
            head->previous = link;
        head = link;
    }
    return head;
}

int main(void)
{
    for (int i = 0; i < 400; i++)
        keep(new_list(lose_link));
    kept = new_list(keep_link);
}
