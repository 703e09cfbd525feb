/* An operator new that carves small blocks from its own arena, and leaves large ones to malloc. */
#include <cstdlib>
#include <new>

static char arena[1 << 24];
static char *next = arena;
static void *spare;

__attribute__((noipa)) void *operator new(std::size_t size)
{
    if (size > 128) {
        if (void *block = std::malloc(size))
            return block;
        throw std::bad_alloc();
    }
    void *block = spare ? spare : (next += 128) - 128;

    spare = spare ? *(void **)spare : nullptr;
    return block;
}

__attribute__((noipa)) void operator delete(void *block) noexcept
{
    if (block < arena || block >= arena + sizeof arena)
        return std::free(block);
    *(void **)block = spare;
    spare = block;
}
