/* The unwinder: from a thread's registers to its frames, by the tables that Python loads.
 *
 * A program calls start_walk(), sets the cursor, and calls run_walk(), which does not return. Tail
 * calls lead through walk_frames (and defer_walk, at a module with no table yet) to the program
 * `walked`, which each investigation defines.
 */

#include "arch.h"
#include "kernel.h"
#include "shared.h"
#include "core/events.c"
#include "core/mappings.c"

enum stage { STAGE_WALK, STAGE_DEFER, STAGE_WALKED, STAGES };

/* The kernel allows 33 tail calls in a row. A walk takes at most 9 of them. */
#define FRAMES_PER_CALL 16
#define TABLE_SEARCH_STEPS 22
#define CACHE_LINES 65536
#define MAX_RETURN_PROBES 8

/* Each program that starts walks has a type of its own for what it must know when one has ended. */
#define WALK_STATE(type, walk)                                             \
    ({                                                                     \
        _Static_assert(sizeof(type) <= sizeof(walk)->state, "no room");    \
        (type *)(walk)->state;                                             \
    })

/* Shared by all CPUs with no lock: a line that was torn by a race fails its check. */
struct cache_line {
    u64 check;
    u64 value;
};

BPF_PROG_ARRAY(stages, STAGES);
BPF_F_TABLE("hash", u32, struct walk, walks, CAPACITY(65536, 4096), ON_DEMAND);
BPF_ARRAY(blank_walk, struct walk, 1);
BPF_HASH(modules, struct file_key, u32, MAX_MODULES);
BPF_ARRAY(tables, struct table, MAX_MODULES);
BPF_F_TABLE("array", u32, u64, table_words, MAX_TABLE_WORDS, BPF_F_MMAPABLE);
BPF_ARRAY(cache, struct cache_line, CACHE_LINES);

static __always_inline struct cache_line *cache_line(u64 key)
{
    u32 index = mix(0, key) % CACHE_LINES;

    return cache.lookup(&index);
}

static __always_inline bool cache_get(struct cache_line *line, u64 key, u64 *value)
{
    *value = *(volatile u64 *)&line->value;
    return (line->check ^ *value) == key;
}

static __always_inline void cache_put(struct cache_line *line, u64 key, u64 value)
{
    *line = (struct cache_line){key ^ value, value};
}

static __always_inline u64 table_word(u32 index)
{
    u64 *word = table_words.lookup(&index);

    return word ? *word : 0;
}

static __always_inline u64 search_table(u64 frame)
{
    u32 module = frame >> FRAME_MODULE_SHIFT;
    struct table *table = tables.lookup(&module);
    u64 offset = frame & FRAME_OFFSET_MASK;

    if (!table || !table->rows)
        return 0;

    /* The first row is at offset 0. The search has no branches for the verifier to explore. */
    u64 row = table->start, count = table->rows;
#pragma nounroll
    for (int step = 0; step < TABLE_SEARCH_STEPS && count > 1; step++) {
        u64 half = count / 2;
        s64 distance = offset - (u32)table_word(row + half);

        OPAQUE(distance);
        s64 before = distance >> 63;
        OPAQUE(before);
        row += half & ~before;
        count -= half;
    }
    return table_word(table->start + table->rows + (table_word(row) >> 32));
}

static __always_inline struct rule rule_at(u64 frame)
{
    struct cache_line *line = cache_line(frame);
    union {
        u64 word;
        struct rule rule;
    } found = {0};

    if (line && !cache_get(line, frame, &found.word)) {
        found.word = search_table(frame);
        cache_put(line, frame, found.word);
    }
    return found.rule;
}

/* Points walk->span at the code around `address`. Fails if its module has no table yet. */
static __always_inline bool find_span(struct walk *walk, u64 address)
{
    u64 page = address & ~(PAGE_SIZE - 1ULL), key = mix(walk->version, page), frame;
    struct cache_line *line = cache_line(key);
    struct mapping mapping;

    if (!line)
        return false;
    if (cache_get(line, key, &frame)) {
        walk->span = (struct span){page, PAGE_SIZE, frame};
        return true;
    }

    u64 vma = find_vma(walk->mm, address);
    if (!holds_code(vma)) {
        walk->span = (struct span){address, 1, address & FRAME_OFFSET_MASK};
        return true;
    }
    describe_vma(walk->mm, vma, &mapping);
    if (mapping.key.inode) {
        u32 *module = modules.lookup(&mapping.key);

        if (!module)
            return false;
        frame = (u64)*module << FRAME_MODULE_SHIFT | (mapping.offset & FRAME_OFFSET_MASK);
    } else {
        frame = (u64)MODULE_ANONYMOUS << FRAME_MODULE_SHIFT | (mapping.start & FRAME_OFFSET_MASK);
    }
    walk->span = (struct span){mapping.start, mapping.end - mapping.start, frame};
    cache_put(line, key, frame + page - mapping.start);
    return true;
}

static __always_inline bool read_stack(struct walk *walk, void *to, u32 size, u64 address)
{
    return address - walk->copy_start < walk->copy_size &&
           !bpf_probe_read_user(to, size, (void *)(address + walk->copy_shift));
}

/* A read costs much the same whatever its size, so one serves many frames. It stops at the end of
 * the page, since the next one may be missing.
 */
static __always_inline bool read_return_address(struct walk *walk, u64 address, u64 *value)
{
    if (address % 8)
        return false;
    if (address - walk->window_start >= walk->window_size) {
        u64 size = PAGE_SIZE - address % PAGE_SIZE;

        CLAMP(size, STACK_WINDOW);
        if (!read_stack(walk, walk->window, size, address))
            return false;
        walk->window_start = address;
        walk->window_size = size;
    }

    u64 at = address - walk->window_start;

    OPAQUE(at);
    *value = *(u64 *)(walk->window + (at & (STACK_WINDOW - 8)));
    return true;
}

/* Few frames need a saved register, so it stays on the stack until one does. */
static __always_inline bool load_register(struct walk *walk, struct saved_register *saved)
{
    if (saved->state == REGISTER_ON_STACK)
        saved->state = read_stack(walk, &saved->value, 8, saved->value) ? REGISTER_KNOWN
                                                                       : REGISTER_LOST;
    return saved->state == REGISTER_KNOWN;
}

static __always_inline void restore_register(struct saved_register *saved, s64 slot, u64 cfa)
{
    if (slot == SLOT_UNCHANGED)
        return;
    if (slot == SLOT_LOST) {
        saved->state = REGISTER_LOST;
        return;
    }
    /* SLOT_AT_FP comes only with RULE_AT_FP, which has just loaded the register. */
    if (slot != SLOT_AT_FP)
        saved->value = cfa + slot * 8;
    saved->state = REGISTER_ON_STACK;
}

/* Returns the return address at `slot`, which another tracer's return probe has replaced. */
static __always_inline u64 displaced_return_address(u64 slot)
{
    u64 state = read_u64(bpf_get_current_task() + OFFSET_task_struct__utask);
    u64 probe = read_u64(state + OFFSET_uprobe_task__return_instances);

#pragma nounroll
    for (int i = 0; i < MAX_RETURN_PROBES && probe; i++) {
        if (read_u64(probe + OFFSET_return_instance__stack) == slot)
            return read_u64(probe + OFFSET_return_instance__orig_ret_vaddr);
        probe = read_u64(probe + OFFSET_return_instance__next);
    }
    return 1;
}

static __always_inline u64 return_trampoline(u64 mm)
{
    u64 area = read_u64(mm + OFFSET_mm_struct__uprobes_state + OFFSET_uprobes_state__xol_area);

    return area ? read_u64(area + OFFSET_xol_area__vaddr) : ADDRESS_MAX;
}

static __always_inline u32 leave_signal_frame(struct walk *walk, struct cursor *cursor)
{
    u64 context = cursor->sp;

    cursor->fp = (struct saved_register){context + SIGNAL_FRAME_FP, REGISTER_ON_STACK};
    cursor->base = (struct saved_register){context + SIGNAL_FRAME_BASE, REGISTER_ON_STACK};
    cursor->exact = true;
    if (read_stack(walk, &cursor->link, 8, context + SIGNAL_FRAME_LINK) &&
        read_stack(walk, &cursor->pc, 8, context + SIGNAL_FRAME_PC) &&
        read_stack(walk, &cursor->sp, 8, context + SIGNAL_FRAME_SP))
        return END_NOT_YET;
    return END_UNREADABLE;
}

static __always_inline u32 move_to_caller(struct walk *walk, struct rule rule)
{
    struct cursor *cursor = &walk->stack.cursor;
    u64 cfa = cursor->sp + rule.offset;

    if (rule.kind != RULE_SP) {
        switch (rule.kind) {
        case RULE_FP:
        case RULE_AT_FP:
        case RULE_BASE: {
            struct saved_register *from = rule.kind == RULE_BASE ? &cursor->base : &cursor->fp;
            if (!load_register(walk, from))
                return END_UNREADABLE;
            cfa = from->value + rule.offset;
            break;
        }
        case RULE_AT_SP:
            break;
        case RULE_PLT:
            cfa += pushed_by_plt_stub(cursor->pc, rule.extra);
            break;
        case RULE_SIGNAL:
            return leave_signal_frame(walk, cursor);
        case RULE_RETURN_IN_LINK:
            if (!cursor->exact)
                return END_UNSUPPORTED;
            cursor->pc = cursor->link;
            cursor->sp = cfa;
            cursor->exact = false;
            return END_NOT_YET;
        case RULE_OUTERMOST:
            return END_COMPLETE;
        case RULE_NONE:
            return END_NO_RULE;
        default:
            return END_UNSUPPORTED;
        }
        if (rule.kind == RULE_AT_SP || rule.kind == RULE_AT_FP) {
            u64 stored;

            if (!read_stack(walk, &stored, 8, cfa))
                return END_UNREADABLE;
            cfa = stored + rule.extra;
        }
    }

    if (!read_return_address(walk, cfa - RETURN_ADDRESS_BYTES, &cursor->pc))
        return END_UNREADABLE;
    if (cursor->pc == walk->trampoline)
        cursor->pc = displaced_return_address(cfa - RETURN_ADDRESS_BYTES);
    restore_register(&cursor->fp, rule.fp_slot, cfa);
    restore_register(&cursor->base, rule.base_slot, cfa);
    cursor->sp = cfa;
    cursor->exact = false;
    return cursor->pc ? END_NOT_YET : END_COMPLETE;
}

static __always_inline u32 take_frame(struct walk *walk)
{
    struct stack_event *stack = &walk->stack;
    /* A call can be a function's last instruction, so a return address may lie in the next one. */
    u64 exact = stack->cursor.exact & 1, address = stack->cursor.pc - 1 + exact;

    if (address - walk->span.start >= walk->span.size)
        if (walk->is_replay || !find_span(walk, address))
            return END_UNKNOWN_MODULE;

    u64 place = walk->span.frame + address - walk->span.start;
    u64 module = place >> FRAME_MODULE_SHIFT;
    /* After a call through a bad pointer, the frame is as on entry to a function. */
    struct rule rule = {.kind = RULE_SP, .offset = RETURN_ADDRESS_BYTES};

    if (module >= MODULE_FIRST_FILE)
        rule = rule_at(place);
    else if (module == MODULE_NOT_CODE && !exact)
        return END_NOT_CODE;

    u64 frame = (place + 1 - exact) | exact * FRAME_EXACT;
    u64 depth = stack->depth;

    if (rule.kind == RULE_SIGNAL)
        frame |= FRAME_SIGNAL;
    if (depth >= MAX_FRAMES)
        return END_TOO_DEEP;
    stack->frames[depth] = frame;
    stack->depth = depth + 1;
    stack->id = mix(stack->id, frame);
    return module == MODULE_ANONYMOUS ? END_ANONYMOUS : move_to_caller(walk, rule);
}

static __always_inline struct walk *current_walk(void)
{
    u32 tid = bpf_get_current_pid_tgid();

    return walks.lookup(&tid);
}

/* The kernel makes a tail call a direct jump if its index is constant. The comment in the assembly
 * keeps the compiler from merging calls that have different ones.
 */
static __always_inline void go_to_stage(void *context, u32 stage)
{
    stages.call(context, stage);
    asm volatile("# %0" : : "i"(stage));
}

static __always_inline void end_walk(void *context, struct walk *walk, u32 end)
{
    walk->stack.end = end;
    walk->stack.id = mix(walk->stack.id, end);
    go_to_stage(context, STAGE_WALKED);
}

int walk_frames(void *context)
{
    struct walk *walk = current_walk();
    u32 end = END_NOT_YET;

    if (!walk)
        return 0;
#pragma nounroll
    for (int i = 0; i < FRAMES_PER_CALL && end == END_NOT_YET; i++)
        end = take_frame(walk);

    if (end == END_NOT_YET) {
        go_to_stage(context, STAGE_WALK);
    } else if (walk->is_replay) {
        walk->stack.end = end;
    } else if (end == END_UNKNOWN_MODULE) {
        walk->deferral_calls = 0;
        go_to_stage(context, STAGE_DEFER);
    } else {
        end_walk(context, walk, end);
    }
    return 0;
}

/* Returns NULL if the table of threads is full. */
static __always_inline struct walk *start_walk(void)
{
    struct walk *walk = current_walk();

    if (!walk) {
        u32 tid = bpf_get_current_pid_tgid(), zero = 0;
        struct walk *blank = blank_walk.lookup(&zero);

        if (blank)
            walks.update(&tid, blank);
        walk = current_walk();
        if (!walk)
            return NULL;
    }

    void *mm = typed_current_mm();
    u64 version = mm ? mappings_version(mm) : 0;

    if (version != walk->version) {
        walk->mm = current_mm();
        walk->version = version;
        walk->span.size = 0;
        walk->trampoline = return_trampoline(walk->mm);
    }
    walk->copy_size = ADDRESS_MAX;
    walk->window_size = 0;
    walk->stack.id = walk->stack.depth = 0;
    return walk;
}

static __always_inline void run_walk(void *context)
{
    go_to_stage(context, STAGE_WALK);
}

static __always_inline bool send_frames(struct walk *walk, u32 type, u64 urgency)
{
    u64 depth = walk->stack.depth;

    walk->stack.event = new_event(type);
    OPAQUE(depth);
    return depth <= MAX_FRAMES &&
           try_send(&walk->stack, offsetof(struct stack_event, frames) + depth * 8, urgency);
}

/* Tells Python which frames walk->stack.id stands for. Once for each id is enough. */
static __always_inline bool publish_stack(struct walk *walk)
{
    return walk->stack.end == END_DEFERRED || send_frames(walk, EVENT_STACK, SOON);
}

/* Walks the user stack of a thread that is in the kernel. Returns only if it cannot. */
static __always_inline void walk_current_thread(void *context, const void *state, u64 state_size)
{
    struct pt_regs registers;
    bpf_probe_read_kernel(&registers, sizeof registers, task_registers(typed_current_task()));
    struct walk *walk = start_walk();
    if (walk) {
        set_cursor(&walk->stack.cursor, &registers, true);
        __builtin_memcpy(walk->state, state, state_size);
        run_walk(context);
    }
    COUNT_DROP(dropped_stacks);
}

static __always_inline void forget_walk(u32 tid)
{
    walks.delete(&tid);
}
