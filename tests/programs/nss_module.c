/* A name service module with an LDAP connection, whose fork handler crashes in libldap. */
#include <ldap.h>
#include <nss.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/socket.h>

static LDAP *directory;
static int children;

static void before_fork(void)
{
    children++;
}

static void in_child(void)
{
    struct sockaddr_storage server;
    LDAPURLDesc damaged = {.lud_exts = (char **)0x58};
    int connection;

    if (children == 1)
        return;
    ldap_get_option(directory, LDAP_OPT_DESC, &connection);
    getpeername(connection, (struct sockaddr *)&server, &(socklen_t){sizeof server});
    ldap_free_urldesc(&damaged);
}

enum nss_status _nss_directory_getpwnam_r(const char *name)
{
    if (!directory && !ldap_initialize(&directory, "ldap://127.0.0.1") && !ldap_connect(directory))
        pthread_atfork(before_fork, NULL, in_child);
    return NSS_STATUS_NOTFOUND;
}
