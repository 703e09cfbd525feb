/* Keeps 41 blocks only in the way that argv[1] names, and loses 7 others. Each kept block is
 * found again and freed at the end, where that can be done.
 */
#include "harness.h"

#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/io_uring.h>
#include <mqueue.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/msg.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#define KEPT 41
#define PAGE 4096
#define WAY(name) if (!strcmp(way, name))
#define READ_WRITE (PROT_READ | PROT_WRITE)

static char *way, globals[KEPT * 9];
static int ends[2];
static void **table;

NOINLINE static void *kept(void)
{
    return keep(calloc(1, 500));
}

NOINLINE static void lose(void)
{
    for (int i = 0; i < 7; i++)
        keep(calloc(1, 300));
}

static void connect_to_itself(int type, int accepts)
{
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, type, 0);

    CHECK(!bind(listener, (void *)&address, sizeof address));
    getsockname(listener, (void *)&address, &(socklen_t){sizeof address});
    listen(listener, 1);
    CHECK(!connect(ends[1] = socket(AF_INET, type, 0), (void *)&address, sizeof address));
    ends[0] = accepts ? accept(listener, NULL, NULL) : listener;
}

/* The ring is so small that only the kernel's requests still have the user data. */
static void submit(struct io_uring_sqe request)
{
    static struct io_uring_params setup;
    static struct io_uring_sqe *entries;
    static char *rings;
    static int ring;

    if (!ring) {
        CHECK((ring = syscall(SYS_io_uring_setup, 1, &setup)) > 0);
        rings = mmap(NULL, setup.sq_off.array + 4, READ_WRITE, MAP_SHARED, ring, 0);
        entries = mmap(NULL, sizeof request, READ_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
    }
    *entries = request;
    ++*(unsigned *)(rings + setup.sq_off.tail);
    CHECK(syscall(SYS_io_uring_enter, ring, 1, 0, 0, NULL, 0) == 1);
}

/* Only a message that has not been received still has the pipe. */
static void send_away(void)
{
    char control[CMSG_SPACE(sizeof(int))] __attribute__((aligned(8)));
    struct msghdr message = {NULL, 0, &(struct iovec){"x", 1}, 1, control, sizeof control};
    int pair[2];

    *(struct cmsghdr *)control = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    *(int *)CMSG_DATA((struct cmsghdr *)control) = ends[0];
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    CHECK(sendmsg(pair[0], &message, 0) == 1);
    close(ends[0]), close(ends[1]);
}

static void *keep_descriptors(void *unshared)
{
    unshare(CLONE_FILES);
    pthread_barrier_wait(unshared);
    for (;;)
        pause();
}

static void leave_to_a_thread(void)
{
    static pthread_barrier_t unshared;

    pthread_barrier_init(&unshared, NULL, 2);
    pthread_create(&(pthread_t){0}, NULL, keep_descriptors, &unshared);
    pthread_barrier_wait(&unshared);
    close(ends[0]), close(ends[1]);
}

static int sized(int file)
{
    CHECK(!ftruncate(file, PAGE));
    return file;
}

NOINLINE static void prepare(void)
{
    sigset_t queued;

    sigemptyset(&queued);
    sigaddset(&queued, SIGRTMIN);
    sigprocmask(SIG_BLOCK, &queued, NULL);
    pipe(ends);
    WAY("stream") socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
    WAY("datagrams") socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends);
    WAY("tcp") connect_to_itself(SOCK_STREAM, 1);
    WAY("tcp-waiting") connect_to_itself(SOCK_STREAM, 0);
    WAY("unix-waiting") {
        struct sockaddr address = {AF_UNIX, "\0hidden"};

        CHECK(!bind(ends[0] = socket(AF_UNIX, SOCK_STREAM, 0), &address, sizeof address));
        listen(ends[0], 1);
        CHECK(!connect(ends[1] = socket(AF_UNIX, SOCK_STREAM, 0), &address, sizeof address));
    }
    WAY("udp") connect_to_itself(SOCK_DGRAM, 0);
    WAY("memfd") ends[0] = ends[1] = memfd_create("spilled", 0);
    WAY("executable") table = mmap(NULL, PAGE, READ_WRITE | PROT_EXEC, MAP_SHARED, sized(memfd_create("code", 0)), 0);
    WAY("paged-out") table = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, sized(open("table", O_RDWR | O_CREAT, 0600)), 0);
    WAY("secret") table = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, sized(syscall(SYS_memfd_secret, 0)), 0);
    WAY("shared") table = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    WAY("protected") table = mmap(NULL, 4L << 30, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    WAY("across-pages") table = mmap(NULL, 300 * KEPT * PAGE, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

NOINLINE static void hide(int number)
{
    static struct __kernel_timespec an_hour = {3600};
    static aio_context_t context;
    uint64_t block = (uint64_t)kept();

    WAY("tag") memcpy(globals + 8 * number, &(uint64_t){block | (uint64_t)~number << 48 | 5}, 8);
    else WAY("shifted") memcpy(globals + 8 * number, &(uint64_t){block << 16 | number}, 8);
    else WAY("end") {
        uint64_t *header = calloc(1, 96);

        *header = block;
        memcpy(globals + 8 * number, &(void *){header + 12}, 8);
    }
    else WAY("signal-stack") {
        static void *previous;

        *(void **)block = previous, previous = number < KEPT - 1 ? (void *)block : NULL;
        CHECK(previous || !syscall(SYS_sigaltstack, &(stack_t){(void *)block, 0, 65536}, NULL));
    } else WAY("packed") memcpy(globals + 9 * number + 1, &block, 8);
    else WAY("across-pages") memcpy((char *)table + PAGE * (number + 1) - 3, &block, 8);
    else WAY("eventfd") eventfd_write(eventfd(0, 0), block);
    else WAY("signal") sigqueue(getpid(), SIGRTMIN, (union sigval){.sival_ptr = (void *)block});
    else WAY("io_uring-poll")
        submit((struct io_uring_sqe){IORING_OP_POLL_ADD, .fd = ends[0], .poll_events = POLLIN, .user_data = block});
    else WAY("io_uring-read")
        submit((struct io_uring_sqe){IORING_OP_READ, .fd = ends[0], .addr = block, .len = 500});
    else WAY("io_uring-timeout")
        submit((struct io_uring_sqe){IORING_OP_TIMEOUT, .addr = (uint64_t)&an_hour, .len = 1, .user_data = block});
    else WAY("io_uring-result") submit((struct io_uring_sqe){IORING_OP_NOP, .user_data = block});
    else WAY("io_uring-buffers")
        submit((struct io_uring_sqe){IORING_OP_PROVIDE_BUFFERS, .fd = 1, .addr = block, .len = 500, .off = number, .buf_group = number % 3 * 50});
    else WAY("aio") {
        struct iocb poll = {block, .aio_lio_opcode = IOCB_CMD_POLL, .aio_fildes = ends[0], .aio_buf = POLLIN};

        CHECK(context || !syscall(SYS_io_setup, 64, &context));
        CHECK(syscall(SYS_io_submit, context, 1, &(struct iocb *){&poll}) == 1);
    } else WAY("system-v") CHECK(!msgsnd(msgget(1, IPC_CREAT), (long[]){1, block}, 8, 0));
    else WAY("message-queue") {
        char name[16];

        snprintf(name, sizeof name, "/%d", number);
        CHECK(!mq_send(mq_open(name, O_RDWR | O_CREAT, 0600, &(struct mq_attr){0, 1, 8}), (char *)&block, 8, 0));
    } else if (table)
        table[number] = (void *)block;
    else
        CHECK(write(ends[1], (char[9]){0}, 1) == 1 && write(ends[1], &block, 8) == 8);
}

int main(int argc, char **argv)
{
    way = argv[1];
    prepare();
    pause_at("ready");
    for (int i = 0; i < KEPT; i++)
        hide(i);
    lose();
    WAY("in-flight") send_away();
    WAY("own-descriptors") leave_to_a_thread();
    WAY("protected") CHECK(!mprotect(table, 4L << 30, PROT_NONE));
    if (!strcmp(way, "paged-out") || !strcmp(way, "shared"))
        CHECK(!madvise(table, PAGE, MADV_DONTNEED));
    scrub_stack();
    pause_at("done");
    /* The scan has taken nothing out of the queue. */
    for (int i = 0; i < KEPT && argc > 2; i++) {
        void *block;

        CHECK(read(ends[0], &block, 1) == 1 && read(ends[0], &block, 8) == 8);
        free(block);
    }
}
