/* Saves what a system call's arguments point to or stand for, while that still exists. */

#include "kernel.h"
#include "shared.h"
#include "core/paths.c"

#define S_IFMT 0170000
#define S_IFSOCK 0140000
#define AF_UNIX 1
#define AF_INET 2
#define AF_INET6 10
#define MAX_DESCRIPTOR_PATH 240
#define UNIX_PATH_MAX 108

/* An item is written whole, and cut to fit afterwards. */
struct call_in_progress {
    struct call call;
    u8 slack[sizeof(struct item) + sizeof(struct path_names)];
};

/* Returns NULL when the call's data is full. */
static __always_inline struct item *open_item(struct call *call, u8 slot, u8 kind)
{
    u64 used = *(volatile u64 *)&call->length;

    if (used >= CALL_DATA - sizeof(struct item))
        return NULL;

    struct item *item = (void *)call->data + used;
    item->slot = slot;
    item->kind = kind;
    return item;
}

static __always_inline void close_item(struct call *call, struct item *item, u64 length)
{
    u64 room = CALL_DATA - sizeof *item - call->length;

    item->length = MIN(length, room);
    call->length += sizeof *item + item->length;
}

/* These fail if the page is not in memory yet. The call itself then brings it in. */
static __always_inline bool save_bytes(struct call *call, u8 slot, u8 kind, u64 address, u64 size)
{
    struct item *item = open_item(call, slot, kind);

    size = MIN(size, MAX_STRING);
    OPAQUE(size);
    if (!item || size > MAX_STRING || bpf_probe_read_user(item + 1, size, (void *)address))
        return false;
    close_item(call, item, size);
    return true;
}

/* A string that was cut short is saved without its NUL. */
static __always_inline bool save_string(struct call *call, u8 slot, u64 address, const u32 limit)
{
    struct item *item = open_item(call, slot, ITEM_BEFORE);
    long length = item ? bpf_probe_read_user_str(item + 1, limit + 2, (void *)address) : -1;

    if (length < 0)
        return false;
    /* Linux 6.1 copies the NUL of an empty string, and does not count it. */
    if (!length)
        length = 1;
    close_item(call, item, length == limit + 2 ? limit : length);
    return true;
}

/* A list that was saved to its end has an ITEM_AFTER. */
static __always_inline bool save_strings(struct call *call, u8 slot, u64 list)
{
    u64 before = call->length, string;

#pragma nounroll
    for (u64 i = 0; i <= MAX_STRINGS; i++) {
        if (bpf_probe_read_user(&string, 8, (void *)(list + 8 * i)))
            break;
        if (!string)
            save_bytes(call, slot, ITEM_AFTER, list, 0);
        if (!string || i == MAX_STRINGS || call->length >= CALL_DATA - sizeof(struct item))
            return true;
        if (!save_string(call, slot, string, MAX_LISTED_STRING))
            break;
    }
    call->length = before;
    return false;
}

static __always_inline bool count_strings(struct call *call, u8 slot, u64 list)
{
    struct item *item = open_item(call, slot, ITEM_COUNT);
    u64 string;

    if (!item)
        return true;
#pragma nounroll
    for (u32 count = 0; count <= MAX_COUNTED_STRINGS; count++) {
        *(u32 *)(item + 1) = count;
        if (bpf_probe_read_user(&string, 8, (void *)(list + 8ULL * count)))
            return false;
        if (!string)
            break;
    }
    close_item(call, item, sizeof(u32));
    return true;
}

/* Only what the user has asked for ever leaves the kernel. */
static __always_inline bool save_list(struct call *call, struct fetch *fetch, u8 slot, u64 list)
{
    if (fetch->kind == FETCH_STRINGS)
        return save_strings(call, slot, list);
    return fetch->kind != FETCH_STRING_COUNT || count_strings(call, slot, list);
}

static __always_inline void save_unix_name(struct call *call, u8 slot, u64 sock)
{
#if HAS(OFFSET_unix_sock__addr)
    u64 peer = read_u64(sock + OFFSET_unix_sock__peer);
    u64 address =
        read_u64(sock + OFFSET_unix_sock__addr) ?: read_u64(peer + OFFSET_unix_sock__addr);
    struct item *item = open_item(call, slot, ITEM_SOCKET_NAME);
    /* The name is a struct sockaddr_un, which starts with two bytes of family. */
    u64 length = read_u32(address + OFFSET_unix_address__len) - 2;

    OPAQUE(length);
    if (item && length <= UNIX_PATH_MAX &&
        !bpf_probe_read_kernel(item + 1, length, (void *)address + OFFSET_unix_address__name + 2))
        close_item(call, item, length);
#endif
}

static __always_inline void describe_socket(struct descriptor *found, u64 sock)
{
    found->family = read_u16(sock + OFFSET_sock_common__skc_family);
    found->type = read_u16(sock + OFFSET_sock__sk_type);
    found->protocol = read_u16(sock + OFFSET_sock__sk_protocol);
    found->local_port = read_u16(sock + OFFSET_sock_common__skc_num);
    *(u16 *)found->remote_port = read_u16(sock + OFFSET_sock_common__skc_dport);
    *(u32 *)found->local = read_u32(sock + OFFSET_sock_common__skc_rcv_saddr);
    *(u32 *)found->remote = read_u32(sock + OFFSET_sock_common__skc_daddr);
#if HAS(OFFSET_sock_common__skc_v6_daddr)
    if (found->family == AF_INET6) {
        bpf_probe_read_kernel(found->local, 16,
                              (void *)sock + OFFSET_sock_common__skc_v6_rcv_saddr);
        bpf_probe_read_kernel(found->remote, 16, (void *)sock + OFFSET_sock_common__skc_v6_daddr);
    }
#endif
}

static __always_inline void save_descriptor(struct call *call, u8 slot, u32 number)
{
    u64 file = file_at(bpf_get_current_task(), number);
    struct item *item = open_item(call, slot, ITEM_DESCRIPTOR);

    if (!file || !item)
        return;

    struct descriptor *found = (void *)(item + 1);
    u64 inode = read_u64(file + OFFSET_file__f_inode);

    found->inode = read_u64(inode + OFFSET_inode__i_ino);
    found->mode = read_u16(inode + OFFSET_inode__i_mode);
    close_item(call, item, sizeof *found);
    if ((found->mode & S_IFMT) == S_IFSOCK) {
        u64 sock = read_u64(read_u64(file + OFFSET_file__private_data) + OFFSET_socket__sk);

        describe_socket(found, sock);
        if (found->family == AF_UNIX)
            save_unix_name(call, slot, sock);
    } else if ((item = open_item(call, slot, ITEM_PATH))) {
        struct path_names *path = (void *)(item + 1);

        read_path(read_u64(file + OFFSET_file__f_path + OFFSET_path__dentry),
                  read_u64(file + OFFSET_file__f_path + OFFSET_path__mnt), path);
        close_item(call, item,
                   offsetof(struct path_names, names) + MIN(path->length, MAX_DESCRIPTOR_PATH));
    }
}
