/* Finding what is mapped at an address, in the kernel's own tree of a process's mappings.
 *
 * bpf_find_vma would do this, but it takes a callback, which bcc cannot compile, and it fails
 * whenever another thread holds the mmap lock. The walk here takes no lock and checks its result.
 */

#include "arch.h"
#include "kernel.h"
#include "shared.h"

#if HAS(OFFSET_mm_struct__mm_mt)

#define MAPLE_MAX_HEIGHT 8
#define MAPLE_LEAF_64 1
#define MAPLE_ARANGE_64 3
#define MAPLE_PIVOTS ((OFFSET_maple_range_64__slot - OFFSET_maple_range_64__pivot) / 8)
#define MAPLE_ARANGE_PIVOTS ((OFFSET_maple_arange_64__slot - OFFSET_maple_arange_64__pivot) / 8)

/* Returns the VMA that may hold `address`, and the last address with the same answer. */
static __always_inline u64 search_vmas(u64 mm, u64 address, u64 *last)
{
    u64 entry = read_u64(mm + OFFSET_mm_struct__mm_mt + OFFSET_maple_tree__ma_root);
    u64 pivots[MAPLE_PIVOTS];

    *last = ADDRESS_MAX;
#pragma nounroll
    for (int level = 0; level < MAPLE_MAX_HEIGHT; level++) {
        /* A node's address carries its type. Pivot n is the last address of slot n. */
        u64 type = entry >> 3 & 15, node = entry & ~255ULL;
        u64 count = type == MAPLE_ARANGE_64 ? MAPLE_ARANGE_PIVOTS : MAPLE_PIVOTS, slot = 0;

        bpf_probe_read_kernel(pivots, sizeof pivots, (void *)node + OFFSET_maple_range_64__pivot);
#pragma unroll
        for (; slot < MAPLE_PIVOTS; slot++) {
            if (pivots[slot] >= address) {
                if (slot < count)
                    *last = pivots[slot];
                break;
            }
        }
        entry = read_u64(node + OFFSET_maple_range_64__pivot + 8 * (count + MIN(slot, count)));
        if (type == MAPLE_LEAF_64)
            return entry;
    }
    return 0;
}

#else

#define RBTREE_MAX_HEIGHT 32

static __always_inline u64 search_vmas(u64 mm, u64 address, u64 *last)
{
    u64 node = read_u64(mm + OFFSET_mm_struct__mm_rb + OFFSET_rb_root__rb_node);

    *last = ADDRESS_MAX;
#pragma nounroll
    for (int level = 0; level < RBTREE_MAX_HEIGHT && node; level++) {
        u64 vma = node - OFFSET_vm_area_struct__vm_rb;
        u64 start = read_u64(vma + OFFSET_vm_area_struct__vm_start);
        u64 end = read_u64(vma + OFFSET_vm_area_struct__vm_end);

        if (address < start) {
            *last = start - 1;
            node = read_u64(node + OFFSET_rb_node__rb_left);
        } else if (address >= end) {
            node = read_u64(node + OFFSET_rb_node__rb_right);
        } else {
            *last = end - 1;
            return vma;
        }
    }
    return 0;
}

#endif

static __always_inline u64 find_vma(u64 mm, u64 address)
{
    u64 last, vma = search_vmas(mm, address, &last);

    if (!vma || read_u64(vma + OFFSET_vm_area_struct__vm_mm) != mm ||
        address < read_u64(vma + OFFSET_vm_area_struct__vm_start) ||
        address >= read_u64(vma + OFFSET_vm_area_struct__vm_end))
        return 0;
    return vma;
}

static __always_inline bool holds_code(u64 vma)
{
    return vma && read_u64(vma + OFFSET_vm_area_struct__vm_flags) & VM_EXEC;
}

static __always_inline u64 time_written(u64 inode)
{
#if HAS(OFFSET_inode__i_mtime_sec)
    u64 seconds = inode + OFFSET_inode__i_mtime_sec, rest = inode + OFFSET_inode__i_mtime_nsec;
#elif HAS(OFFSET_inode____i_mtime)
    u64 seconds = inode + OFFSET_inode____i_mtime, rest = seconds + 8;
#else
    u64 seconds = inode + OFFSET_inode__i_mtime, rest = seconds + 8;
#endif

    return read_u64(seconds) << 32 | read_u32(rest);
}

/* The key is zero for anonymous memory. */
static __always_inline void describe_vma(u64 mm, u64 vma, struct mapping *mapping)
{
    u64 file = read_u64(vma + OFFSET_vm_area_struct__vm_file);

    *mapping = (struct mapping){
        .start = read_u64(vma + OFFSET_vm_area_struct__vm_start),
        .end = read_u64(vma + OFFSET_vm_area_struct__vm_end),
    };
    if (file) {
        u64 inode = read_u64(file + OFFSET_file__f_inode);

        mapping->offset = read_u64(vma + OFFSET_vm_area_struct__vm_pgoff) * PAGE_SIZE;
        mapping->size = read_u64(inode + OFFSET_inode__i_size);
        mapping->key = (struct file_key){inode, read_u64(inode + OFFSET_inode__i_ino),
                                         mix(time_written(inode), mapping->size)};
        mapping->dentry = read_u64(file + OFFSET_file__f_path + OFFSET_path__dentry);
        mapping->mount = read_u64(file + OFFSET_file__f_path + OFFSET_path__mnt);
    } else if (mapping->start == vdso_of(mm)) {
        mapping->key.inode = INODE_VDSO;
    }
}

/* A number that changes whenever the mappings may have. Kernels before 6.4 keep no such count. */
static __always_inline u64 mappings_version(void *typed_mm)
{
    if (HAS(OFFSET_mm_struct__mm_lock_seq))
        return mix(MEMBER(u64, typed_mm, MM_ID_OFFSET) << 32,
                   MEMBER(u32, typed_mm, OFFSET_mm_struct__mm_lock_seq));
    return mix(mix(0, bpf_get_current_pid_tgid()), bpf_ktime_get_ns());
}
