/* Looks a user up and forks, three times. It is its own LDAP server, as far as connect() goes. */
#include "harness.h"

#include <arpa/inet.h>
#include <nss.h>
#include <pwd.h>
#include <sys/wait.h>

NOINLINE static void run_job(void)
{
    getpwnam("somebody");
    if (fork() == 0)
        execl("/bin/true", "true", NULL);
    wait(NULL);
}

int main(void)
{
    struct sockaddr_in address = {AF_INET, htons(389), {htonl(INADDR_LOOPBACK)}};
    int server = socket(AF_INET, SOCK_STREAM, 0);

    CHECK(!bind(server, (struct sockaddr *)&address, sizeof address) && !listen(server, 1));
    __nss_configure_lookup("passwd", "directory");
    pause_at("ready");
    for (int job = 0; job < 3; job++)
        run_job();
    pause_at("done");
}
