/* Makes calls of every decoded kind, for comparison with strace: calls FOLDER. Or: calls time N. */
#include "harness.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>

static void use_files(void)
{
    char text[64];
    int file = open("a \"b\"\n\303\251", O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0640);

    write(file, "hunter2", 7);
    lseek(file, -3, SEEK_END);
    read(file, text, sizeof text);
    fcntl(file, F_SETFL, fcntl(file, F_GETFL) | O_NONBLOCK);
    fcntl(file, F_GETFD);
    flock(file, LOCK_EX | LOCK_NB);
    ftruncate(file, 4096);
    fstat(file, &(struct stat){0});
    dup3(file, 77, O_CLOEXEC);
    mkdir("folder", 0755);
    symlink("folder", "link");
    readlink("link", text, sizeof text);
    rename("link", "other");
    unlink("other");
    unlinkat(AT_FDCWD, "folder", AT_REMOVEDIR);
    access("missing", R_OK | W_OK);
    umask(027);

    void *map = mmap(NULL, 4096, PROT_READ, MAP_SHARED, file, 0);
    mprotect(map, 4096, PROT_NONE);
    madvise(map, 4096, MADV_DONTNEED);
    munmap(mremap(map, 4096, 8192, MREMAP_MAYMOVE), 8192);
}

static void use_sockets(void)
{
    struct sockaddr_in address = {AF_INET, htons(389), {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_un name = {AF_UNIX, "\0abstract"};
    int server = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), pair[2], events = epoll_create1(0);
    int client = socket(AF_INET, SOCK_STREAM, IPPROTO_TCP);
    char text[8];

    setsockopt(server, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    bind(server, (struct sockaddr *)&address, sizeof address);
    listen(server, 5);
    connect(client, (struct sockaddr *)&address, sizeof address);
    getpeername(client, (struct sockaddr *)&address, &(socklen_t){sizeof address});
    getsockopt(client, SOL_SOCKET, SO_ERROR, &(int){0}, &(socklen_t){sizeof(int)});
    send(client, "hunter2", 7, MSG_NOSIGNAL);
    recv(accept4(server, NULL, NULL, SOCK_NONBLOCK), text, sizeof text, MSG_PEEK);
    poll((struct pollfd[]){{client, POLLIN | POLLOUT}, {server, POLLIN}}, 2, -1);
    epoll_ctl(events, EPOLL_CTL_ADD, client, &(struct epoll_event){EPOLLOUT | EPOLLET, {.u64 = 7}});
    epoll_wait(events, &(struct epoll_event){0}, 1, 0);
    shutdown(client, SHUT_RDWR);
    socketpair(AF_UNIX, SOCK_DGRAM, 0, pair);
    bind(pair[0], (struct sockaddr *)&name, 11);
    pipe2(pair, O_NONBLOCK | O_CLOEXEC);
    read(pair[0], text, 1);
    eventfd(3, EFD_CLOEXEC);
}

static void use_processes(void)
{
    sigset_t signals;
    int status;

    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    sigaddset(&signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &signals, &signals);
    sigaction(SIGHUP, &(struct sigaction){.sa_handler = SIG_IGN, .sa_flags = SA_RESTART}, NULL);
    kill(0, 0);
    getrlimit(RLIMIT_STACK, &(struct rlimit){0});
    nanosleep(&(struct timespec){0, 1000}, NULL);
    if (fork() == 0)
        execl("/bin/sh", "sh", "-c", "exit 3", NULL);
    wait(&status);
    syscall(999, 1, 2, 3, 4, 5, 6);
}

NOINLINE static void close_connection(int descriptor)
{
    close(descriptor);
    NO_TAIL_CALL;
}

NOINLINE static void close_everything(void)
{
    for (int descriptor = 3; descriptor < 200; descriptor++)
        close(descriptor);
}

NOINLINE static void finish_job(void)
{
    int descriptor = open("/dev/null", O_RDONLY);

    close_connection(descriptor);
    close(descriptor);
    NO_TAIL_CALL;
}

int main(int argc, char **argv)
{
    while (argc > 2 && pause_at("ready")) {
        long count = atol(argv[2]);
        double start = seconds();

        for (long i = 0; i < count; i++)
            syscall(SYS_getppid);
        say_number((seconds() - start) * 1e9 / count);
    }
    if (argc > 2 || chdir(argv[1]))
        return 0;
    /* An unrolled loop would make several stacks of this one. */
    for (volatile int job = 0; job < 13; job++)
        finish_job();
    use_files();
    use_sockets();
    use_processes();
    close_everything();
}
