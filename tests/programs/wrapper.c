/* A preloaded malloc that ends in a jump to the real one, by its name or by a pointer. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

#ifdef BY_POINTER
static void *(*real)(size_t);
#else
void *__libc_malloc(size_t);
#define real __libc_malloc
#endif

void *malloc(size_t size)
{
#ifdef BY_POINTER
    if (!real)
        real = dlsym(RTLD_NEXT, "malloc");
#endif
    return real(size);
}
