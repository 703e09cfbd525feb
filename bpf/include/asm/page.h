/* bcc sizes its ring buffers in pages. */
#define PAGE_SIZE 4096
