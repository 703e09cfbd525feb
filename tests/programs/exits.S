/* Pool functions that each leave in another way. Each takes a size, and returns `next`. */
#define FUNCTION(name, ...) \
    .globl name; .type name, @function; name: .cfi_startproc; __VA_ARGS__; .cfi_endproc; .size name, . - name
#define TAKE(register) mov register, [rip + next]; add [rip + next], rdi

    .intel_syntax noprefix
    .data
next:
    .quad pool
hook:
    .quad 0
    .globl set_hook
    .bss
pool:
    .skip 1 << 20
    .text
FUNCTION(straight, TAKE(rax); ret)
FUNCTION(by_copy, push rbx; TAKE(rbx); test rbx, rbx; je 1f; mov rax, rbx; pop rbx; ret; 1: ud2)
FUNCTION(by_offset, push rbx; TAKE(rdx); sub rdx, 16; jmp 1f; 1: lea rax, [rdx + 16]; pop rbx; ret)
FUNCTION(from_stack, push rbx; TAKE(rdx); mov [rsp], rdx; xor edx, edx; je 1f; ud2; 1: mov rax, [rsp]; pop rdx; ret)
FUNCTION(stored_late, push rbx; TAKE(rdx); jmp 1f; 1: mov [rsp], rdx; mov rax, [rsp]; pop rdx; ret)
FUNCTION(with_frame, push rbp; mov rbp, rsp; and rsp, -256; TAKE(rax); jmp 1f; 1: leave; ret)
FUNCTION(computed, push rbx; pop rbx; TAKE(rax); not rax; jmp 1f; 1: not rax; ret)
FUNCTION(by_tail_call, push rbx; pop rbx; jmp .Lhelper)
FUNCTION(by_memset, push rbx; pop rbx; mov rdx, rdi; TAKE(rax); mov rdi, rax; xor esi, esi; jmp memset@PLT)
FUNCTION(by_switch, push rbx; pop rbx; lea rdx, [rip + 2f]; xor eax, eax; movsxd rax, dword ptr [rdx + rax * 4]; add rax, rdx; jmp rax; 3: test eax, eax; jne 4f; nop; 1: TAKE(rax); 4: ret; .section .rodata; 2: .long 1b - 2b; .text)
FUNCTION(by_hook, push rbx; pop rbx; mov rax, [rip + hook]; jmp rax)
FUNCTION(helper, .Lhelper: TAKE(rax); ret)
FUNCTION(set_hook, mov [rip + hook], rdi; ret)
FUNCTION(hooked, TAKE(rax); ret)
    .section .note.GNU-stack, "", @progbits
