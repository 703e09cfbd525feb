/* Instances of two GObject types, one of which has a private part. */
#include "harness.h"

#include <glib-object.h>

typedef struct { GObject parent; long id[4]; } JobTicket;
typedef GObjectClass JobTicketClass;
typedef GObject JobWorker;
typedef GObjectClass JobWorkerClass;
typedef struct { long state[20]; } JobWorkerPrivate;

G_DEFINE_TYPE(JobTicket, job_ticket, G_TYPE_OBJECT)
G_DEFINE_TYPE_WITH_PRIVATE(JobWorker, job_worker, G_TYPE_OBJECT)

static void job_ticket_class_init(JobTicketClass *class) {}
static void job_ticket_init(JobTicket *self) {}
static void job_worker_class_init(JobWorkerClass *class) {}
static void job_worker_init(JobWorker *self) {}

void *tickets[1009], *workers[307];

int main(void)
{
    for (int i = 0; i < 1009; i++)
        tickets[i] = g_object_new(job_ticket_get_type(), NULL);
    for (int i = 0; i < 307; i++)
        workers[i] = g_object_new(job_worker_get_type(), NULL);
    pause_at("ready");
}
