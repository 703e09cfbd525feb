/* Function openings, each a trap for the choice of a probe's site.
 * A label `_site` marks the answer. */
#define FUNCTION(name, ...) \
    .globl name; .type name, @function; name: __VA_ARGS__; .size name, . - name
#define SITE(name) .globl name##_site; name##_site:

    .intel_syntax noprefix
    .text
FUNCTION(pushes_first, SITE(pushes_first) push r12; pop r12; ret)
FUNCTION(marked_branch, endbr64; SITE(marked_branch) push rbp; pop rbp; ret)
FUNCTION(tests_first, test rdi, rdi; SITE(tests_first) je 1f; nop; 1: ret)
FUNCTION(moves_argument, mov r8, rdi; xor edi, edi; SITE(moves_argument) jz 1f; 1: ret)
FUNCTION(moves_stack, sub rsp, 8; SITE(moves_stack) jz 1f; 1: add rsp, 8; ret)
FUNCTION(loses_argument, add rdi, 15; push rbx; pop rbx; ret)
FUNCTION(loses_low_byte, mov dil, 1; push rbx; pop rbx; ret)
FUNCTION(keeps_half, mov eax, edi; xor edi, edi; push rbx; pop rbx; ret)
FUNCTION(loses_copy_to_mul, mov rdx, rdi; xor edi, edi; mul rsi; jo 1f; 1: ret)
FUNCTION(loops_back, xor eax, eax; 1: inc eax; cmp eax, 3; jne 1b; ret)
FUNCTION(switches, test rsi, rsi; jz 1f; movsxd rax, dword ptr [rdx + rsi * 4]; add rax, rdx; jmp rax; 1: ret)
FUNCTION(returns_at_once, xor eax, eax; ret; push rbx)
FUNCTION(calls_by_register, mov rax, rsi; call rax; push rbx; pop rbx; ret)
FUNCTION(entered_from_afar, xor eax, eax; .Linside: push rbx; pop rbx; ret)
    .skip 300, 0xcc
FUNCTION(far_away, jmp .Linside)
FUNCTION(entered_from_nearby, xor eax, eax; .Lnear: push rbx; pop rbx; ret)
FUNCTION(nearby, jmp .Lnear)
    .section .note.GNU-stack, "", @progbits
