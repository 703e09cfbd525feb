"""x86-64: registers, system calls, machine code, and the code that runs in a target."""
