/* Dies microseconds after its exec, in a library that memtrace has never seen. */
#include "harness.h"

#ifdef LIBRARY
NOINLINE void library_work(volatile int *pointer)
{
    *pointer = 1;
}
#else
void library_work(volatile int *pointer);

int main(void)
{
    library_work(NULL);
    return 1;
}
#endif
