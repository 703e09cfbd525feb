/* A daemon whose children die before exec. Its fork handler frees the session, and after a while
 * the daemon advances that pointer past a prefix: from then on, every child aborts.
 */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline))

static char *session;

NOINLINE static void forget_session(void)
{
    free(session);
    session = NULL;
}

NOINLINE static void run_job(void)
{
    if (fork() == 0) {
        execl("/bin/true", "true", NULL);
        _exit(127);
    }
    wait(NULL);
}

int main(void)
{
    /* As daemons do, it has no standard error, and leaves no core files. */
    close(STDERR_FILENO);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    session = strdup("ldap://directory");
    pthread_atfork(NULL, NULL, forget_session);
    for (int job = 0;; job++) {
        if (job == 12)
            session += strlen("ldap://");
        run_job();
        usleep(250000);
    }
}
