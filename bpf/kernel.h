/* Reading the kernel's structures with no headers.
 *
 * Each OFFSET_type__member and SIZE_type that the sources mention is defined from the running
 * kernel's BTF. One that the kernel lacks is a compile error, unless it is tested with HAS().
 * Kernel pointers are plain u64 here, which also keeps bcc from rewriting their uses.
 */

#define ADDRESS_MAX (~0ULL)
#define HAS(offset) ((offset) >= 0)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define ADD(counter, amount) __sync_fetch_and_add(&(counter), (amount))
/* Stops the compiler from dropping a bound that it can prove and the verifier cannot. */
#define OPAQUE(value) asm volatile("" : "+r"(value))
/* The compiler may test one copy of a value and use another, which an older verifier refuses. */
#define CLAMP(value, limit) asm volatile("if %0 <= %1 goto +1; %0 = %1" : "+r"(value) : "i"(limit))

/* Before 6.1, a tracing program that allocates map elements as it runs makes the kernel warn. */
#if HAS(SIZE_bpf_mem_alloc)
#define ON_DEMAND BPF_F_NO_PREALLOC
#define CAPACITY(on_demand, preallocated) (on_demand)
#else
#define ON_DEMAND 0
#define CAPACITY(on_demand, preallocated) (preallocated)
#endif

/* Helpers from Linux 5.11 and 5.15, which an older bcc does not declare. */
#define typed_current_task ((void *(*)(void))158)
#define attach_cookie ((u64 (*)(void *context))174)
#define task_registers ((struct pt_regs *(*)(void *task))175)

static __always_inline u64 read_u64(u64 address)
{
    u64 value;

    bpf_probe_read_kernel(&value, sizeof value, (void *)address);
    return value;
}

static __always_inline u32 read_u32(u64 address)
{
    u32 value;

    bpf_probe_read_kernel(&value, sizeof value, (void *)address);
    return value;
}

static __always_inline u16 read_u16(u64 address)
{
    u16 value;

    bpf_probe_read_kernel(&value, sizeof value, (void *)address);
    return value;
}

/* A member behind a pointer whose type the verifier knows. It needs no call of a helper. */
#define MEMBER(type, pointer, offset) (*(type volatile *)((char *)(pointer) + (offset)))

/* The verifier allows no arithmetic on this pointer, so most code takes current_mm(). */
static __always_inline void *typed_current_mm(void)
{
    return MEMBER(void *, typed_current_task(), OFFSET_task_struct__mm);
}

static __always_inline u64 current_mm(void)
{
    return read_u64(bpf_get_current_task() + OFFSET_task_struct__mm);
}

static __always_inline u64 file_at(u64 task, u32 descriptor)
{
    u64 table = read_u64(read_u64(task + OFFSET_task_struct__files) + OFFSET_files_struct__fdt);

    if (descriptor >= read_u32(table + OFFSET_fdtable__max_fds))
        return 0;
    return read_u64(read_u64(table + OFFSET_fdtable__fd) + descriptor * 8ULL);
}

/* The task whose /proc folder the current one has open, or 0 if that has gone. */
static __always_inline u64 task_of_folder(u32 descriptor)
{
    u64 inode = read_u64(file_at(bpf_get_current_task(), descriptor) + OFFSET_file__f_inode);
    u64 pid = read_u64(inode - OFFSET_proc_inode__vfs_inode + OFFSET_proc_inode__pid);
    u64 link = read_u64(pid + OFFSET_pid__tasks);

    return link ? link - OFFSET_task_struct__pid_links : 0;
}

static __always_inline bool is_oom_victim(u64 task)
{
    return read_u64(read_u64(task + OFFSET_task_struct__signal) + OFFSET_signal_struct__oom_mm);
}

static __always_inline u64 mix(u64 hash, u64 value)
{
    hash = (hash ^ value) * 0x9e3779b97f4a7c15ULL;
    return hash ^ hash >> 32;
}
