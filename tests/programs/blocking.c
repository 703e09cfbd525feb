/* Makes each blocking call that signal(7) lists, in a thread of its own: blocking SECONDS [signals].
 *
 * Every call times out after SECONDS, or is woken then by a child. With `signals`, a child keeps
 * sending signals that the program ignores. Prints each call's name, result, errno and duration.
 */
#include "harness.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/futex.h>
#include <linux/io_uring.h>
#include <mqueue.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/msg.h>
#include <sys/sem.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <termios.h>

#define MUCH (1 << 20)
#define MAX_CASES 100
#define SPAN (&(struct timespec){wait_ms / 1000, wait_ms % 1000 * 1000000})

static int wait_ms, count;
static char pattern[MUCH];
static struct {
    const char *name;
    long (*run)(void);
    pid_t tid;
    long result;
    int error;
    double began, seconds;
} cases[MAX_CASES];
static __thread typeof(cases[0]) *own;
static pthread_barrier_t all_set;

#define CASE(name)                                               \
    static long case_##name(void);                               \
    __attribute__((constructor)) static void list_##name(void)   \
    {                                                            \
        cases[count++] = (typeof(cases[0])){#name, case_##name}; \
    }                                                            \
    static long case_##name(void)

static void begin(void)
{
    pthread_barrier_wait(&all_set);
    own->began = seconds();
}

static long end(long result)
{
    own->error = result < 0 ? errno : 0;
    own->seconds = seconds() - own->began;
    return result;
}

#define TIMED(call) (begin(), end(call))

/* A child does this when the time is up. It takes no lock, so it is safe after a fork. It exits
 * only later, since -f holds each exit, and those that are waited for would queue behind the rest.
 */
static volatile double *start_time;
#define LATER(...)                                                       \
    ({                                                                   \
        pid_t child = syscall(SYS_fork);                                 \
        if (!child) {                                                    \
            while (!*start_time || seconds() < *start_time + wait_ms / 1e3) \
                usleep(10000);                                           \
            __VA_ARGS__;                                                 \
            usleep(200000);                                              \
            _exit(0);                                                    \
        }                                                                \
        child;                                                           \
    })

static struct timespec deadline(void)
{
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    now.tv_nsec += SPAN->tv_nsec;
    return (struct timespec){now.tv_sec + SPAN->tv_sec + now.tv_nsec / 1000000000,
                             now.tv_nsec % 1000000000};
}

static int with_time_outs(int socket)
{
    struct timeval span = {wait_ms / 1000, wait_ms % 1000 * 1000};

    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &span, sizeof span);
    setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &span, sizeof span);
    return socket;
}

static __thread int ends[2];

static int stream(void)
{
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    return ends[0];
}

static int full_stream(void)
{
    int socket = stream();

    while (send(socket, pattern, 4096, MSG_DONTWAIT) > 0)
        continue;
    return socket;
}

static __thread struct sockaddr_un address;
static __thread socklen_t address_size;

static int listener(void)
{
    int socket_ = socket(AF_UNIX, SOCK_STREAM, 0);

    address.sun_family = AF_UNIX;
    address_size = sizeof address;
    CHECK(!bind(socket_, (void *)&address, 2) && !listen(socket_, 0));
    getsockname(socket_, (void *)&address, &address_size);
    return socket_;
}

static int connected(int socket)
{
    return connect(socket, (void *)&address, address_size);
}

/* The child exits with 0 if it has read the pattern, whole and in order. */
static pid_t drain_later(int from)
{
    return LATER({
        static char copy[MUCH];
        long got = 0, more = 1;

        while (got < MUCH && poll(&(struct pollfd){from, POLLIN}, 1, 1000) > 0 && more > 0)
            got += more = read(from, copy + got, MUCH - got);
        _exit(memcmp(copy, pattern, MUCH) != 0);
    });
}

static long if_intact(long result, pid_t reader)
{
    int status = 1;

    waitpid(reader, &status, 0);
    return status ? -2 : result;
}

#define PARTS ((struct iovec[]){{pattern, 1000}, {pattern + 1000, 0}, {pattern + 1000, MUCH / 2}, \
                                {pattern + 1000 + MUCH / 2, MUCH / 2 - 1000}})
#define MESSAGE(parts, length) (&(struct msghdr){.msg_iov = parts, .msg_iovlen = length})
#define ONE_BYTE (&(struct iovec){&(char){0}, 1})

#define TRANSFER(name, open, call)             \
    CASE(name)                                 \
    {                                          \
        int out = open;                        \
        pid_t reader = drain_later(ends[out == ends[0]]); \
        return if_intact(TIMED(call), reader); \
    }

static int pattern_file(void)
{
    int file = memfd_create("pattern", 0);

    pwrite(file, pattern, MUCH, 0);
    return file;
}

static int pattern_pipe(void)
{
    int both[2];

    CHECK(!pipe(both) && fcntl(both[1], F_SETPIPE_SZ, MUCH) >= MUCH);
    write(both[1], pattern, MUCH);
    return both[0];
}

TRANSFER(write_pipe, (pipe(ends), ends[1]), write(out, pattern, MUCH))
TRANSFER(writev_pipe, (pipe(ends), ends[1]), writev(out, PARTS, 4))
TRANSFER(write_socket, stream(), write(out, pattern, MUCH))
TRANSFER(send, stream(), send(out, pattern, MUCH, 0))
TRANSFER(sendmsg, stream(), sendmsg(out, MESSAGE(PARTS, 4), 0))
TRANSFER(sendfile, stream(), sendfile(out, pattern_file(), NULL, MUCH))
TRANSFER(splice, stream(), splice(pattern_pipe(), NULL, out, NULL, 2 * MUCH, 0))

CASE(sendmmsg)
{
    struct iovec parts[] = {{pattern, 1000}, {pattern + 1000, MUCH - 2000}, {pattern + MUCH - 1000, 1000}};
    struct mmsghdr messages[] = {{*MESSAGE(parts, 2)}, {*MESSAGE(parts + 2, 1)}};
    int out = stream();
    pid_t reader = drain_later(ends[1]);
    long sent = TIMED(sendmmsg(out, messages, 2, 0));

    return if_intact(sent + messages[0].msg_len + messages[1].msg_len, reader);
}

/* Each buffer that is taken gives it its whole time-out anew. */
CASE(write_timed_to_slow_reader)
{
    int out = stream();

    setsockopt(out, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){1}, sizeof(struct timeval));
    if (!syscall(SYS_fork)) {
        static char copy[MUCH];

        while (!*start_time)
            usleep(10000);
        for (int i = 1; i <= 4; i++) {
            while (seconds() < *start_time + i * wait_ms / 4e3)
                usleep(10000);
            recv(ends[1], copy, i < 4 ? MUCH / 5 : MUCH - MUCH / 5 * 3, MSG_WAITALL);
        }
        _exit(0);
    }
    return TIMED(write(out, pattern, MUCH));
}

CASE(peek_all)
{
    struct sockaddr_in place = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    int server = socket(AF_INET, SOCK_STREAM, 0), in = socket(AF_INET, SOCK_STREAM, 0);

    CHECK(!bind(server, (void *)&place, sizeof place) && !listen(server, 1));
    getsockname(server, (void *)&place, &(socklen_t){sizeof place});
    CHECK(!connect(in, (void *)&place, sizeof place));

    int out = accept(server, NULL, NULL);

    write(out, pattern, 5);
    LATER(write(out, pattern, 5));
    return TIMED(recv(in, (char[10]){0}, 10, MSG_WAITALL | MSG_PEEK));
}

#define RECEIVE_ALL(name, call)                             \
    CASE(name)                                              \
    {                                                       \
        char *copy = malloc(2000);                          \
        struct iovec parts[] = {{copy, 700}, {copy + 700, 1300}}; \
        int in = stream();                                  \
        write(ends[1], pattern, 500);                       \
        LATER(write(ends[1], pattern + 500, 1500));         \
        long result = TIMED(call);                          \
        return memcmp(copy, pattern, 2000) ? -2 : result;   \
    }

RECEIVE_ALL(recv_all, recv(in, copy, 2000, MSG_WAITALL))
RECEIVE_ALL(recvmsg_all, recvmsg(in, MESSAGE(parts, 2), MSG_WAITALL))

#define SIMPLE(name, setup, call) \
    CASE(name)                    \
    {                             \
        int fd = ({ setup; });    \
        return TIMED(call);       \
    }

#define FED (pipe(ends), LATER(write(ends[1], "x", 1)), ends[0])
#define EVENT (&(struct epoll_event){0})

SIMPLE(read, FED, read(fd, &(char){0}, 1))
SIMPLE(readv, FED, readv(fd, ONE_BYTE, 1))
SIMPLE(read_timed, with_time_outs(stream()), read(fd, &(char){0}, 1))
SIMPLE(recv_timed, with_time_outs(stream()), recv(fd, &(char){0}, 1, 0))
SIMPLE(recvmsg_timed, with_time_outs(stream()), recvmsg(fd, MESSAGE(ONE_BYTE, 1), 0))
SIMPLE(recvmmsg_timed, with_time_outs(stream()),
       recvmmsg(fd, &(struct mmsghdr){*MESSAGE(ONE_BYTE, 1)}, 1, 0, NULL))
SIMPLE(recv_all_timed, (with_time_outs(stream()), write(ends[1], "x", 1), ends[0]),
       recv(fd, (char[9]){0}, 9, MSG_WAITALL))
SIMPLE(write_timed, with_time_outs(full_stream()), write(fd, "x", 1))
SIMPLE(send_timed, with_time_outs(full_stream()), send(fd, "x", 1, 0))
SIMPLE(sendmsg_timed, with_time_outs(full_stream()), sendmsg(fd, MESSAGE(ONE_BYTE, 1), 0))
SIMPLE(send_part_timed, with_time_outs(stream()), send(fd, pattern, MUCH, 0))
SIMPLE(send_to_reader_that_leaves, (stream(), LATER(shutdown(ends[1], SHUT_RDWR)), ends[0]),
       send(fd, pattern, MUCH, MSG_NOSIGNAL) > 0)
SIMPLE(accept_timed, with_time_outs(listener()), accept(fd, NULL, NULL))
SIMPLE(accept, int l = listener(); LATER(connected(socket(AF_UNIX, SOCK_STREAM, 0))); l,
       accept(fd, NULL, NULL) > 0)
SIMPLE(connect_timed, listener(); connected(socket(AF_UNIX, SOCK_STREAM, 0));
       with_time_outs(socket(AF_UNIX, SOCK_STREAM, 0)), connected(fd))
SIMPLE(connect, int l = listener(); connected(socket(AF_UNIX, SOCK_STREAM, 0));
       LATER(accept(l, NULL, NULL)); socket(AF_UNIX, SOCK_STREAM, 0), connected(fd))
SIMPLE(wait4, LATER(_exit(0)), wait4(fd, NULL, 0, NULL) == fd)
SIMPLE(waitid, LATER(_exit(0)), waitid(P_PID, fd, &(siginfo_t){0}, WEXITED))
SIMPLE(epoll_wait, epoll_create1(0), epoll_wait(fd, EVENT, 1, wait_ms))
SIMPLE(epoll_pwait, epoll_create1(0), epoll_pwait(fd, EVENT, 1, wait_ms, &(sigset_t){0}))
SIMPLE(epoll_pwait2, epoll_create1(0), syscall(SYS_epoll_pwait2, fd, EVENT, 1, SPAN, NULL, 8))
SIMPLE(poll, 0, poll(NULL, 0, wait_ms))
SIMPLE(ppoll, 0, ppoll(NULL, 0, SPAN, NULL))
SIMPLE(select, 0, select(0, NULL, NULL, NULL, &(struct timeval){0, wait_ms * 1000}))
SIMPLE(pselect, 0, pselect(0, NULL, NULL, NULL, SPAN, NULL))
SIMPLE(nanosleep, 0, syscall(SYS_nanosleep, SPAN, NULL))
SIMPLE(clock_nanosleep, 0, clock_nanosleep(CLOCK_MONOTONIC, 0, SPAN, NULL))
SIMPLE(usleep, 0, usleep(wait_ms * 1000))
SIMPLE(futex, 0, syscall(SYS_futex, &(int){0}, FUTEX_WAIT, 0, SPAN))
SIMPLE(sigtimedwait, 0, sigtimedwait(&(sigset_t){0}, NULL, SPAN))

/* Here the register with the time-out is used again. */
CASE(epoll_wait_inline)
{
    register long time_out __asm__("r10") = wait_ms;
    long result = SYS_epoll_wait, fd = epoll_create1(0);
    struct epoll_event event;

    begin();
    time_out = wait_ms;
    __asm__ volatile("syscall" : "+a"(result), "+r"(time_out) : "D"(fd), "S"(&event), "d"(1) : "rcx", "r11", "memory");
    return end(time_out == wait_ms ? result : -2);
}

static void do_nothing(int number)
{
}

static int signal_later(void)
{
    pid_t process = getpid(), thread = gettid();

    return LATER(tgkill(process, thread, SIGUSR1));
}

static sigset_t *blocked_signal(void)
{
    static __thread sigset_t set;

    sigaddset(&set, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &set, NULL);
    return &set;
}

SIMPLE(pause, signal_later(), pause())
SIMPLE(sigsuspend, signal_later(), sigsuspend(&(sigset_t){0}))
SIMPLE(sigwaitinfo, signal_later(), sigwaitinfo(blocked_signal(), NULL))
SIMPLE(epoll_wait_until_handler, (signal_later(), epoll_create1(0)), epoll_wait(fd, EVENT, 1, -1))
SIMPLE(write_until_handler, (pipe(ends), signal_later(), ends[1]), write(fd, pattern, MUCH))

CASE(recv_timed_until_handler)
{
    int socket = stream();

    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){600}, sizeof(struct timeval));
    signal_later();
    return TIMED(recv(socket, &(char){0}, 1, 0));
}

CASE(recvmmsg)
{
    struct mmsghdr messages[] = {{*MESSAGE(ONE_BYTE, 1)}, {*MESSAGE(ONE_BYTE, 1)}};

    socketpair(AF_UNIX, SOCK_DGRAM, 0, ends);
    write(ends[1], "x", 1);
    LATER(write(ends[1], "y", 1));
    return TIMED(recvmmsg(ends[0], messages, 2, 0, NULL));
}

CASE(open_fifo)
{
    mkfifo("fifo", 0600);
    LATER(open("fifo", O_WRONLY));
    return TIMED(open("fifo", O_RDONLY) > 0);
}

CASE(read_inotify)
{
    int watch = inotify_init();

    mkdir("watched", 0700);
    inotify_add_watch(watch, "watched", IN_CREATE);
    LATER(mkdir("watched/new", 0700));
    return TIMED(read(watch, (char[256]){0}, 256));
}

static int raw_terminal(int least, int tenths)
{
    struct termios mode;

    ends[1] = posix_openpt(O_RDWR | O_NOCTTY);
    unlockpt(ends[1]);
    ends[0] = ioctl(ends[1], TIOCGPTPEER, O_RDWR | O_NOCTTY);
    tcgetattr(ends[0], &mode);
    cfmakeraw(&mode);
    mode.c_cc[VMIN] = least;
    mode.c_cc[VTIME] = tenths;
    tcsetattr(ends[0], TCSANOW, &mode);
    return ends[0];
}

static int with_low_water(int socket, int least)
{
    setsockopt(socket, SOL_SOCKET, SO_RCVLOWAT, &least, sizeof least);
    return socket;
}

#define HALF_FED(open) (open, write(ends[1], pattern, 20), LATER(write(ends[1], pattern, 20)), ends[0])

SIMPLE(read_terminal_timed, raw_terminal(0, wait_ms / 100), read(fd, &(char){0}, 1))
SIMPLE(read_terminal_least, HALF_FED(raw_terminal(40, 0)), read(fd, (char[50]){0}, 50))
SIMPLE(read_low_water, HALF_FED(with_low_water(stream(), 40)), read(fd, (char[50]){0}, 50))
SIMPLE(peek_from_offset,
       HALF_FED((setsockopt(stream(), SOL_SOCKET, SO_PEEK_OFF, &(int){0}, sizeof(int)))),
       (recv(fd, (char[50]){0}, 20, MSG_PEEK), recv(fd, (char[50]){0}, 50, MSG_PEEK)))
SIMPLE(writev_part_timed, with_time_outs(stream()), writev(fd, PARTS, 4))
SIMPLE(recv_low_water, HALF_FED(with_low_water(stream(), 40)), recv(fd, (char[50]){0}, 50, 0))

CASE(flock)
{
    int holder = open("flock", O_CREAT | O_RDWR, 0600), waiter = open("flock", O_RDWR);

    flock(holder, LOCK_EX);
    LATER(flock(holder, LOCK_UN));
    return TIMED(flock(waiter, LOCK_EX));
}

CASE(fcntl_lock)
{
    int holder = open("lock", O_CREAT | O_RDWR, 0600), waiter = open("lock", O_RDWR);

    fcntl(holder, F_OFD_SETLK, &(struct flock){F_WRLCK});
    LATER(fcntl(holder, F_OFD_SETLK, &(struct flock){F_UNLCK}));
    return TIMED(fcntl(waiter, F_OFD_SETLKW, &(struct flock){F_WRLCK}));
}

static mqd_t queue(const char *name, int messages)
{
    struct mq_attr one = {.mq_maxmsg = 1, .mq_msgsize = 1};
    mqd_t opened = mq_open(name, O_CREAT | O_RDWR, 0600, &one);

    if (messages)
        mq_send(opened, "x", 1, 0);
    return opened;
}

#define UNTIL(call) ({ struct timespec until = deadline(); call; })
#define TEXT (&(struct { long type; char text[8192]; }){1})
#define TAKE (&(struct sembuf){0, -1})

SIMPLE(mq_timedreceive, queue("/empty", 0), UNTIL(mq_timedreceive(fd, &(char){0}, 1, NULL, &until)))
SIMPLE(mq_timedsend, queue("/full", 1), UNTIL(mq_timedsend(fd, "x", 1, 0, &until)))
SIMPLE(mq_receive, int q = queue("/fed", 0); LATER(mq_send(q, "x", 1, 0)); q,
       mq_receive(fd, &(char){0}, 1, NULL))
SIMPLE(mq_send, int q = queue("/drained", 1); LATER(mq_receive(q, &(char){0}, 1, NULL)); q,
       mq_send(fd, "x", 1, 0))
SIMPLE(msgrcv, int q = msgget(IPC_PRIVATE, 0600); LATER(msgsnd(q, TEXT, 1, 0)); q,
       msgrcv(fd, TEXT, 1, 0, 0))
SIMPLE(msgsnd, int q = msgget(IPC_PRIVATE, 0600); while (!msgsnd(q, TEXT, 8192, IPC_NOWAIT));
       LATER(msgrcv(q, TEXT, 8192, 0, 0)); q, msgsnd(fd, TEXT, 8192, 0))
SIMPLE(semop, int s = semget(IPC_PRIVATE, 1, 0600); LATER(semop(s, &(struct sembuf){0, 1}, 1)); s,
       semop(fd, TAKE, 1))
SIMPLE(semtimedop, semget(IPC_PRIVATE, 1, 0600), semtimedop(fd, TAKE, 1, SPAN))
SIMPLE(sem_timedwait, 0, UNTIL(sem_timedwait(&(sem_t){0}, &until)))
SIMPLE(pthread_cond_timedwait, 0,
       UNTIL(pthread_cond_timedwait(&(pthread_cond_t){0}, &(pthread_mutex_t){0}, &until)))

CASE(io_getevents)
{
    aio_context_t context = 0;

    syscall(SYS_io_setup, 1, &context);
    return TIMED(syscall(SYS_io_getevents, context, 1, 1, &(struct io_event){0}, SPAN));
}

CASE(io_uring_enter)
{
    int ring = syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){0});
    struct io_uring_getevents_arg wait = {.ts = (long)SPAN};
    int flags = IORING_ENTER_GETEVENTS | IORING_ENTER_EXT_ARG;

    return TIMED(syscall(SYS_io_uring_enter, ring, 0, 1, flags, &wait, sizeof wait));
}

/* It never sleeps, and a signal makes it return early. */
CASE(getrandom)
{
    static char random[MUCH];
    long least = MUCH;

    begin();
    while (seconds() < own->began + wait_ms / 1e3) {
        long got = syscall(SYS_getrandom, random, MUCH, 0);

        least = got < least ? got : least;
        usleep(20000);
    }
    return end(least);
}

static void *run(void *which)
{
    own = which;
    own->tid = gettid();
    own->result = own->run();
    return NULL;
}

int main(int argc, char **argv)
{
    pthread_t threads[MAX_CASES];
    pid_t process = getpid();

    wait_ms = atof(argv[1]) * 1000;
    for (int i = 0; i < MUCH; i++)
        pattern[i] = i % 251;
    start_time = mmap(NULL, 8, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = do_nothing}, NULL);
    signal(SIGHUP, SIG_IGN);
    pthread_barrier_init(&all_set, NULL, count + 1);
    pause_at("ready");
    for (int i = 0; i < count; i++)
        pthread_create(&threads[i], NULL, run, &cases[i]);
    pthread_barrier_wait(&all_set);
    *start_time = seconds();
    if (argc > 2 && !syscall(SYS_fork)) {
        while (!usleep(130000) && !kill(process, SIGCHLD) && !kill(process, SIGHUP))
            for (int i = 0; i < count; i++)
                tgkill(process, cases[i].tid, SIGURG);
        _exit(0);
    }
    say("waiting");
    for (int i = 0; i < count; i++) {
        pthread_join(threads[i], NULL);
        printf("%s %ld %d %.3f\n", cases[i].name, cases[i].result, cases[i].error, cases[i].seconds);
    }
    puts("done");
}
