/* Loads each library in turn, calls it 1,009 times at once, and unloads it. */
#include "harness.h"

#include <dlfcn.h>

int main(int argc, char **argv)
{
    pause_at("ready");
    for (int i = 1; i < argc; i++) {
        if (i > 1 && getenv("PAUSE_BETWEEN"))
            pause_at("unloaded");

        void *plugin = dlopen(argv[i], RTLD_NOW);
        void (*work)(size_t) = dlsym(plugin, "plugin_work");

        /* --fast looks for new libraries a few times a second, and never samples a first call. */
        if (getenv("SETTLE")) {
            usleep(700000);
            free(keep(malloc(1)));
        }
        for (int call = 0; call < 1009; call++)
            work(100);
        if (i < argc - 1 || !getenv("KEEP_LAST"))
            dlclose(plugin);
    }
    pause_at("done");
}
