# The gate, which runs in the target. It has a stock of entries for each shape of function, and
# memory/gate/gate.py writes a function's address into each one that it uses.
#
# An ordinary call only counts its bytes down and jumps on. A sampled block is noted in a table,
# and it and its free pass a `nop`, on which memtrace puts a probe. With no probe there, as after
# memtrace is killed, the gate works just the same. It takes no lock, and calls nothing but the
# allocator. rax, r10 and r11 are free for its use: no allocation function takes them.

    .include "gate_layout.s"
    .intel_syntax noprefix
    .text
code:

# Its data follows the code, in private memory that starts as zeros.
    .set distances, code + CODE_BYTES          # DISTANCES random distances between samples
    .set shards, distances + 8 * DISTANCES     # a line for each thread: bytes left, and a seed
    .set overflows, shards + 64 * SHARDS       # samples that found their bucket full
    .set counts, overflows + 64                # the entries in each bucket, one byte each
    .set buckets, counts + BUCKETS             # eight inverted addresses each, which are no roots

.macro hash to, from, bits
    movabs \to, 0x9e3779b97f4a7c15
    imul \to, \from
    shr \to, 64 - \bits
.endm

# Draws the next distance into the shard at r11. Sets the zero flag on the shard's first use.
draw:
    push rdx
    mov rdx, [r11 + 8]
    lea rax, [rdx + r11 + 1]
    movabs r10, 6364136223846793005
    imul rax, r10
    or rax, 1
    ror rax, 1
    mov [r11 + 8], rax
    hash r10, rax, DISTANCE_BITS
    lea rax, [rip + distances]
    mov rax, [rax + 8 * r10]
    mov [r11], rax
    test rdx, rdx
    pop rdx
    ret

# Notes the block in rax. Sets the zero flag if it is in the table now. Keeps rax.
note:
    mov rsi, rax
    not rsi
    hash rcx, rax, BUCKET_BITS
    mov rdx, rcx
    shl rdx, 6
    lea r10, [rip + buckets]
    add rdx, r10
    # It is there already if its last free went around the gate.
    .irp at, 0, 8, 16, 24, 32, 40, 48, 56
    cmp [rdx + \at], rsi
    je 2f
    .endr
    .irp at, 0, 8, 16, 24, 32, 40, 48, 56
    xor eax, eax
    lock cmpxchg [rdx + \at], rsi
    je 1f
    .endr
    lock inc qword ptr [rip + overflows]
    jmp 2f
1:  lea r10, [rip + counts]
    lock inc byte ptr [r10 + rcx]
    xor eax, eax
2:  mov rax, rsi
    not rax
    ret

# Takes the block in r10, of bucket rax, out of the table. Sets the zero flag if it was there.
forget:
    not r10
    mov r11, rax
    shl r11, 6
    push rdx
    lea rdx, [rip + buckets]
    add r11, rdx
    pop rdx
    .irp at, 0, 8, 16, 24, 32, 40, 48, 56
    cmp [r11], r10
    je 1f
    lea r11, [r11 + 8]
    .endr
    ret
1:  mov qword ptr [r11], 0
    lea r11, [rip + counts]
    lock dec byte ptr [r11 + rax]
    xor eax, eax
    ret

# One function. `block`, `size`, `count` and `result` are registers, or empty.
# No exception can pass a frame of the gate. So for operator new, which has `plain` set, a sampled
# call goes to malloc or, if `aligned`, to memalign; and only if that fails, on to what may throw.
.macro gate name, block, size, count, result, plain, aligned
    .balign 16
entry_\name:
    endbr64
.ifnb \block
    hash rax, \block, BUCKET_BITS
    lea r11, [rip + counts]
    cmp byte ptr [r11 + rax], 0
    je 1f
    mov r10, \block
    call forget
    jne 1f
freed_\name:
    nop
1:
.endif
.ifnb \size
    hash r11, "qword ptr fs:[0]", SHARD_BITS
    shl r11, 6
    lea rax, [rip + shards]
    add r11, rax
    mov rax, \size
  .ifnb \count
    imul rax, \count
  .endif
    sub [r11], rax
    jbe 2f
.endif
3:  jmp [rip + real_\name]
.ifnb \size
2:  push rax
    call draw
    jne 4f
    pop rax
    jmp 3b
4:  push rdi
    push rsi
  .ifnb \plain
    .if \aligned
    xchg rdi, rsi
    .endif
    call [rip + plain_\name]
  .else
    call [rip + real_\name]
  .endif
    pop rsi
    pop rdi
    pop r8
    mov r9, rax
  .ifnb \result
    test eax, eax
    jne 5f
    mov rax, [\result]
  .endif
    test rax, rax
  .ifnb \plain
    je 3b
  .else
    je 5f
  .endif
    call note
    jne 5f
    # The stack is as it was on entry, the size is in r8, and the block in rax.
called_\name:
    nop
returned_\name:
    nop
5:  mov rax, r9
    ret
.endif
    .balign 8
real_\name:
    .quad 0
.ifnb \plain
plain_\name:
    .quad 0
.endif
.endm

# The entries of one shape are numbered from 0 to 8 * `groups` - 1, in octal.
.macro entries shape, groups, block, size, count, result, plain, aligned
  .irpc high, 01234567
    .if \high < \groups
      .irpc low, 01234567
    gate \shape\()_\high\low, \block, \size, \count, \result, \plain, \aligned
      .endr
    .endif
  .endr
.endm

    entries free, 6, rdi
    entries malloc, 4, , rdi
    entries calloc, 2, , rsi, rdi
    entries realloc, 2, rdi, rsi
    entries reallocarray, 2, rdi, rdx, rsi
    entries memalign, 1, , rsi
    entries posix_memalign, 1, , rdx, , rdi
    entries new, 1, , rdi, , , 1, 0
    entries aligned_new, 1, , rdi, , , 1, 1
