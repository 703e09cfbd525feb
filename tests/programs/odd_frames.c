/* Frames that cannot be unwound, and names from other languages. */
#include "harness.h"

#include <sys/mman.h>

NOINLINE void allocate(void)
{
    keep(malloc(59));
}

void without_unwind_rows(void);
__asm__(".text\n"
        ".type without_unwind_rows, @function\n"
        "without_unwind_rows: push %rax; call allocate; pop %rax; ret\n"
        ".size without_unwind_rows, . - without_unwind_rows");

NOINLINE void legacy_rust(void) __asm__("_ZN5queue5Queue4push17h0123456789abcdefE");
NOINLINE void current_rust(void) __asm__("_RNvCs15kBYyAo9fc_5queue6submit");

void legacy_rust(void)
{
    keep(malloc(61));
}

void current_rust(void)
{
    legacy_rust();
    NO_TAIL_CALL;
}

int main(void)
{
    /* push %rax; call *%rdi; pop %rax; ret */
    static const char code[] = "\x50\xff\xd7\x58\xc3";
    void *page =
        mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANON, -1, 0);

    memcpy(page, code, sizeof code);
    pause_at("ready");
    without_unwind_rows();
    ((void (*)(void (*)(void)))page)(allocate);
    current_rust();
    pause_at("done");
}
