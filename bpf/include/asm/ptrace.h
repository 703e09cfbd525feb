/* bcc only needs the name. arch.h has the members. */
struct pt_regs;
