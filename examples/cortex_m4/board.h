/* What main.c needs of the board. Files are the host's, which a debugger or an emulator serves. */
#include <stddef.h>
#include <stdint.h>

enum { FOR_READING = 1, FOR_WRITING = 5 };
int file_open(const char *name, int mode);
int file_read(int file, void *to, size_t size); /* whether all the bytes were there */
void file_write(int file, const void *from, size_t size);

extern uint32_t stack_start[];

/* SysTick's counter, which falls by one with each cycle of the clock, and has 24 bits. */
#define COUNTER (*(volatile uint32_t *)0xE000E018)
#define COUNTER_MASK 0xFFFFFF
