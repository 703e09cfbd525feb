/* Every constant and layout that Python shares with the BPF programs.
 *
 * tracer/abi.py reads this file, so keep to its three forms: a #define of one number, an enum,
 * and a struct with one member a line.
 */

/* ---- Every program ---- */

#define RING_BYTES 16777216
#define MAX_PATH 512
#define MAX_NAME 256
#define TASK_NAME 16

/* Only Python writes these, and only the programs read them. */
struct settings {
    u64 is_recording;
    /* How many of the deferred walks Python has finished. */
    u64 replayed_walks;
    u64 min_size;
    u64 max_size;
    /* The mean bytes between samples, or 0. */
    u64 sample_rate;
    u64 follows_forks;
    u64 streams_calls;
    u64 streams_stacks;
    u64 only_failed;
    /* The function that the kernel calls for each trap of a uprobe. */
    u64 trap_notifier;
};

/* Only the programs write these. */
struct counters {
    u64 deferred_walks;
    u64 dropped_events;
    u64 dropped_allocations;
    u64 dropped_stacks;
    u64 untraced_children;
};

enum event_type {
    EVENT_STACK,
    EVENT_DEFERRED_STACK,
    EVENT_DEFERRAL_START,
    EVENT_MAPPING,
    EVENT_STACK_PAGE,
    EVENT_EXEC,
    EVENT_THREAD_EXIT,
    EVENT_CALL,
    EVENT_CRASH,
    EVENT_SAMPLE,
    EVENT_RANGE,
    EVENT_FORK,
};

struct event {
    u32 type;
    u32 pid;
    u32 tid;
    u32 padding;
};

/* Where a process stands in the tree under a target. */
struct lineage {
    /* The pids of that target and of its own parent. */
    u32 root;
    u32 parent;
    /* 0 for a target, 1 for its children, and so on. */
    u32 generation;
    /* Which of the target's children it is, or from generation 2 on, which of its descendants. */
    u32 ordinal;
    u32 has_execed;
    /* These three are 0 if the fork was not seen. */
    u32 parent_threads;
    u64 fork_time;
    u64 fork_stack;
};

struct family {
    u32 children;
    u32 descendants;
};

/* An mm_id numbers one address space. A process gets a new one at fork and at exec. */
struct process {
    u64 mm_id;
    u32 pid;
    /* Probes are bound to this thread, so Python must hear of its exit. */
    u32 probed_tid;
    /* New probes are attached before the old ones go, and then take over all at once. */
    u64 probe_set;
    struct lineage lineage;
};

struct exec_event {
    struct event event;
    u64 mm_id;
    u64 time;
};

struct ending {
    u64 time;
    u32 wait_status;
    u32 is_oom_victim;
};

/* A path as its names, each ending in NUL, from the file up to the root. */
struct path_names {
    u32 length;
    u32 complete;
    /* MAX_PATH, and room for one more name. */
    char names[768];
};

/* ---- Unwinding ---- */

#define MAX_FRAMES 128
#define MAX_MODULES 16384
#define MAX_TABLE_WORDS 4194304
#define MAX_PENDING_REPLAYS 8192
#define STACK_WINDOW 2048

/* A frame is a module's number, two flags, and an offset in that module's file. */
#define FRAME_MODULE_SHIFT 50
#define FRAME_EXACT 0x2000000000000
#define FRAME_SIGNAL 0x1000000000000
#define FRAME_OFFSET_MASK 0xffffffffffff

/* In the first two, a frame's offset is its address. */
enum module_number {
    MODULE_NOT_CODE,
    MODULE_ANONYMOUS,
    MODULE_FIRST_FILE,
};

/* How to find a frame's CFA: its caller's stack pointer, just above the return address. */
enum rule_kind {
    RULE_NONE,
    RULE_SP,
    RULE_FP,
    RULE_BASE,
    RULE_AT_SP,
    RULE_AT_FP,
    RULE_PLT,
    RULE_SIGNAL,
    RULE_RETURN_IN_LINK,
    RULE_OUTERMOST,
    RULE_UNSUPPORTED,
};

/* Where a caller's register is: these values, or a count of words from the CFA. */
#define SLOT_UNCHANGED 0
#define SLOT_AT_FP 127
#define SLOT_LOST 126

struct rule {
    s32 offset;
    u8 kind;
    s8 fp_slot;
    s8 base_slot;
    /* Added after the load of a RULE_AT_*; for RULE_PLT, where in a stub its push is done. */
    u8 extra;
};

/* A module's table is `rows` of these in order, then the rules that they count to. */
struct row {
    u32 offset;
    u32 rule;
};

struct table {
    u32 start;
    u32 rows;
};

#define INODE_VDSO 1

struct file_key {
    u64 inode;
    u64 number;
    /* It changes when the file is overwritten in place. */
    u64 version;
};

enum walk_end {
    END_NOT_YET,
    END_COMPLETE,
    END_TOO_DEEP,
    END_NO_RULE,
    END_UNSUPPORTED,
    END_UNREADABLE,
    END_NOT_CODE,
    END_ANONYMOUS,
    END_STILL_LOADING,
    END_UNKNOWN_MODULE,
    END_DEFERRED,
};

/* Code addresses from `start` on, and the frame that `start` stands for. */
struct span {
    u64 start;
    u64 size;
    u64 frame;
};

enum register_state {
    REGISTER_KNOWN,
    REGISTER_ON_STACK,
    REGISTER_LOST,
};

struct saved_register {
    u64 value;
    u64 state;
};

struct cursor {
    u64 pc;
    u64 sp;
    /* The register that has the return address in a function which keeps that off the stack. */
    u64 link;
    /* The frame pointer, and the other register that a frame may be found by. */
    struct saved_register fp;
    struct saved_register base;
    /* Whether pc is the interrupted instruction itself, and not a return address. */
    u64 exact;
};

struct stack_event {
    struct event event;
    u64 id;
    u32 depth;
    u32 end;
    struct cursor cursor;
    /* The first address whose mapping a deferred walk has yet to send, or 0. */
    u64 next_mapping;
    u64 frames[MAX_FRAMES];
};

/* One thread's unwinder. A uprobe program can be preempted, so this cannot be per CPU. */
struct walk {
    /* What the program that starts the walk leaves for `walked`: see WALK_STATE. */
    u64 state[5];
    u64 mm;
    u64 version;
    u64 trampoline;
    struct span span;
    /* A replay reads a copy of the stack, which lies `copy_shift` bytes from the original. */
    u64 is_replay;
    u64 copy_start;
    u64 copy_size;
    u64 copy_shift;
    u64 deferral_calls;
    u64 window_start;
    u64 window_size;
    struct stack_event stack;
    u8 window[STACK_WINDOW];
};

struct mapping {
    u64 start;
    u64 end;
    u64 offset;
    struct file_key key;
    u64 size;
    u64 dentry;
    u64 mount;
};

struct mapping_event {
    struct event event;
    struct mapping mapping;
};

struct stack_page_event {
    struct event event;
    u64 address;
    u8 bytes[4096];
};

/* ---- Queries from Python ---- */

#define MAX_REGISTERS 34

struct answer {
    u32 global_pid;
    u32 global_tid;
    u64 mm_id;
    u64 is_oom_victim;
    struct mapping mapping;
    struct cursor cursor;
    /* A struct pt_regs, and the thread pointer. */
    u64 registers[MAX_REGISTERS];
    u64 thread_pointer;
    struct path_names path;
};

/* The addresses of the kernel's variables that empty_bits_at takes, or 0. */
struct page_table_symbols {
    u64 addresses[3];
};

/* ---- The supervisor ---- */

/* A thread's sleep would have timed out `ticks` of the kernel's clock after `time`. */
struct time_out {
    u64 time;
    s64 ticks;
    /* How often the thread had gone to sleep by then. */
    u64 sleeps;
};

/* ---- Heap ---- */

#define NO_REGISTER 255
/* In place of the result's register: the "size" is a string to copy, and the count its limit. */
#define COPIES_STRING 254
#define PEEK_BYTES 65536
#define DISTANCES 1024

enum call_shape {
    SHAPE_HEAP,
    /* In these three, the count is mmap's flags, or mremap's old size. */
    SHAPE_MAP,
    SHAPE_REMAP,
    SHAPE_UNMAP,
};

/* The cookie of a probe on a function's opening. */
struct probe_site {
    u16 function;
    u8 shape;
    u8 flags;
    /* Offsets in struct pt_regs, or NO_REGISTER. The block is the one that the call gives up. */
    u8 block_register;
    u8 size_register;
    u8 count_register;
    /* Where the call stores the new block, if it does not return it. */
    u8 result_register;
};

#define SITE_STEPPED 1
#define SITE_MAY_THROW 2
/* glibc frees the blocks in a thread's cache a second time, when the thread ends. */
#define SITE_FREES_TWICE 4
/* The other flags number the set of probes. Only one set counts at a time: see struct process. */
#define SITE_SET_SHIFT 3
#define PROBE_SETS 32

#define EXIT_LOADS_RESULT 2
#define EXIT_ESCAPES 4
#define ALWAYS 16

/* The cookie of a probe on one of a function's ways out. */
struct exit_site {
    u8 flags;
    /* The condition code under which the jump leads out, or ALWAYS. */
    u8 condition;
    /* The result, and the address of the return address, are each a register plus a number. */
    u8 result_register;
    u8 frame_register;
    s16 result_addend;
    s16 frame_addend;
};

struct block_key {
    u64 address;
    u64 mm_id;
};

/* The time of an entry whose block has been freed. */
#define VACANT 0

struct block {
    u64 size;
    u64 time;
    /* The key of its struct origin, or 0 if there was no room for that. */
    u64 origin;
};

/* The outermost probed call that a thread is in. */
struct pending_call {
    /* The caller's frame. Its stack pointer is 0 when no call is pending. */
    struct cursor caller;
    struct probe_site site;
    u64 mm_id;
    u64 size;
    u64 count;
    u64 result_address;
    u64 time;
    /* What a resize gave up on entry, to be put back if it fails. */
    u64 old_address;
    struct block old_block;
    /* Whether only an exception could keep its end from being seen. */
    u64 may_throw;
    /* What follows belongs to the thread, and not to the call. */
    u64 last_caller_sp;
    u64 calls;
    u64 running_ns;
    u64 waiting_ns;
    /* How far the freeing of a linked list has come. */
    u64 chain_next;
    u64 chain_offset;
    /* With sampling: the bytes to the next sample, or 0 before the first draw. */
    u64 until_sample;
};

/* One call stack in one address space, and what it holds now. */
struct origin {
    u64 stack;
    u64 mm_id;
    s64 bytes;
    u64 function;
    /* What it held at the heap's peak, if `peak` is still that. Else it holds the same now. */
    s64 peak;
    s64 bytes_at_peak;
    /* The sizes of the blocks that it has made. */
    u64 smallest;
    u64 largest;
};

struct heap_level {
    s64 bytes;
    s64 peak;
    u64 peak_time;
    s64 vacancies;
};

/* Addresses that were unmapped, and others that were mapped: anonymous ones have an origin. */
struct range_event {
    struct event event;
    u64 mm_id;
    u64 called_at;
    u64 returned_at;
    u64 old_start;
    u64 old_size;
    u64 start;
    u64 size;
    u64 origin;
    u64 shape;
};

struct heap_usage {
    u64 allocations;
    u64 frees;
    s64 blocks;
    /* At least this many allocations and frees went around the probes. */
    u64 unseen_allocations;
    u64 unseen_frees;
    /* The frees of blocks that are not in the table, such as those from before the trace. */
    u64 other_frees;
    u64 emulated_traps;
    u64 stepped_traps;
    u64 walks;
    u64 timed_walks;
    u64 walk_ns;
    /* How long the threads that meet probes have been on a CPU, and have waited for one. */
    u64 running_ns;
    u64 waiting_ns;
};

/* ---- System calls ---- */

#define MAX_CALL_NUMBER 1024
#define HISTORY 64
#define CALL_DATA 832
#define MAX_STRING 512
#define MAX_STRINGS 12
#define MAX_COUNTED_STRINGS 256
#define MAX_LISTED_STRING 64
#define NO_ARGUMENT 255

/* What to save of an argument, beside its value. */
enum fetch_kind {
    FETCH_NOTHING,
    FETCH_DESCRIPTOR,
    FETCH_STRING,
    FETCH_STRINGS,
    FETCH_STRING_COUNT,
    FETCH_IN,
    FETCH_IN_OUT,
    FETCH_OUT,
    FETCH_OUT_BY_RESULT,
    FETCH_OUT_BY_POINTER,
    FETCH_DESCRIPTOR_PAIR,
};

/* At most `size` bytes. With a `count_argument`, that many times `unit` bytes. */
struct fetch {
    u8 kind;
    u8 count_argument;
    u8 unit;
    u8 padding;
    u32 size;
};

struct plan {
    struct fetch arguments[6];
    u32 returns_descriptor;
    u32 is_skipped;
};

/* A call's data is a series of items, each this header and `length` bytes. */
struct item {
    u8 slot;
    u8 kind;
    u16 length;
};

/* Slots 0 to 5 are the arguments. */
#define SLOT_RESULT 6
#define SLOT_PAIR 7

enum item_kind {
    ITEM_BEFORE,
    ITEM_AFTER,
    ITEM_DESCRIPTOR,
    ITEM_PATH,
    ITEM_SOCKET_NAME,
    ITEM_COUNT,
};

struct descriptor {
    u64 inode;
    u16 mode;
    u16 family;
    u16 type;
    u16 protocol;
    u16 local_port;
    u8 remote_port[2];
    u8 local[16];
    u8 remote[16];
    u32 padding;
};

enum call_state {
    CALL_NONE,
    CALL_RUNNING,
    CALL_RETURNED,
    /* Not calls, but told among them. `number` is the signal or the wait status. */
    CALL_SIGNAL,
    CALL_EXIT,
};

struct call {
    struct event event;
    u64 start;
    u64 duration;
    u64 stack;
    /* How many calls the thread had made before. */
    u64 sequence;
    /* This call after the one before it, as a key of the map `healthy`. */
    u64 step;
    u32 number;
    u16 state;
    u16 is_32_bit;
    u64 arguments[6];
    s64 result;
    u64 length;
    u8 data[CALL_DATA];
};

struct call_kind {
    u32 number;
    u16 is_32_bit;
    u16 error;
};

struct call_totals {
    u64 count;
    u64 nanoseconds;
};

/* A close that failed. `first` is the stack of the close before it, or 0 if none was seen. */
struct bad_close {
    u64 first;
    u64 second;
    u32 root;
    s32 descriptor;
};

/* ---- Crashes and spins ---- */

#define MAX_MESSAGE 512
#define NOT_MAPPED 0x80000000
#define VM_READ 1
#define VM_WRITE 2
#define VM_EXEC 4

struct task_name {
    char text[TASK_NAME];
};

struct sender {
    u32 signal;
    u32 pid;
    u32 uid;
    struct task_name name;
};

enum access {
    ACCESS_READ,
    ACCESS_WRITE,
    ACCESS_EXECUTE,
};

/* The delivery of one of the signals that mean a crash. */
struct fault {
    u32 signal;
    s32 code;
    u64 address;
    u64 pc;
    u64 sp;
    u64 time;
    u64 stack;
    /* An enum access, if it was a page fault. */
    u32 access;
    u32 tid;
    /* The VM_ flags at `address` and at `sp`, or NOT_MAPPED. */
    u32 address_flags;
    u32 sp_flags;
    /* How many times in a row it has been the very same. */
    u64 repeats;
    struct sender sender;
    u32 padding;
};

struct crash_event {
    struct event event;
    struct lineage lineage;
    struct task_name name;
    u64 phase;
    struct fault fatal;
    /* The last one that a handler took. */
    struct fault handled;
    char message[MAX_MESSAGE];
};

struct sample_event {
    struct event event;
    u64 time;
    u64 stack;
    u64 calls;
    u64 blocked;
    struct fault handled;
};
