/* Registers a fork handler in the way that does not remove it when the library is unloaded. */
int __register_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void),
                      void *owner);

static void in_child(void) {}

__attribute__((constructor)) static void start(void)
{
    __register_atfork(0, 0, in_child, 0);
}
