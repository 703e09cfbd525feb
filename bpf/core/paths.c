/* Spelling out the path of a file, as seen from the root of its mount namespace. */

#include "kernel.h"
#include "shared.h"

#define MAX_PATH_STEPS 32

static __always_inline void read_path(u64 dentry, u64 vfsmount, struct path_names *path)
{
    u64 mount = vfsmount - OFFSET_mount__mnt;

    path->length = path->complete = 0;
#pragma nounroll
    for (int step = 0; step < MAX_PATH_STEPS; step++) {
        u64 parent = read_u64(dentry + OFFSET_dentry__d_parent);

        if (dentry == read_u64(mount + OFFSET_mount__mnt + OFFSET_vfsmount__mnt_root)) {
            u64 outer = read_u64(mount + OFFSET_mount__mnt_parent);

            if (outer == mount)
                goto complete;
            dentry = read_u64(mount + OFFSET_mount__mnt_mountpoint);
            mount = outer;
            continue;
        }

        /* Through memory, so that the verifier does not track every possible sum. */
        u64 used = *(volatile u32 *)&path->length;
        u64 name = read_u64(dentry + OFFSET_dentry__d_name + OFFSET_qstr__name);

        if (used >= MAX_PATH)
            return;
        long length = bpf_probe_read_kernel_str(path->names + used, MAX_NAME, (void *)name);
        if (length < 0)
            return;
        path->length = used + length;
        if (parent == dentry)
            goto complete;
        dentry = parent;
    }
    return;
complete:
    path->complete = 1;
}
