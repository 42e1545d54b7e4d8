/* Start a Cortex-M4 with no operating system, and reach the host by semihosting. */
#include "board.h"

#include <string.h>

#define COPROCESSOR_ACCESS (*(volatile uint32_t *)0xE000ED88)
#define COUNTER_CONTROL (*(volatile uint32_t *)0xE000E010)
#define COUNTER_RELOAD (*(volatile uint32_t *)0xE000E014)
enum { OPEN = 1, WRITE = 5, READ = 6, EXIT = 0x18, SUCCESS = 0x20026, FAILURE = 0x20023 };

extern char stack_end[], data_start[], data_end[], data_in_flash[], bss_start[], bss_end[];
int main(void);

static int ask_host(int request, uintptr_t argument) {
    register int r0 __asm__("r0") = request;
    register uintptr_t r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

static int ask_about_file(int request, uintptr_t a, uintptr_t b, uintptr_t c) {
    const uintptr_t words[] = {a, b, c};
    return ask_host(request, (uintptr_t)words);
}

int file_open(const char *name, int mode) {
    return ask_about_file(OPEN, (uintptr_t)name, mode, strlen(name));
}

int file_read(int file, void *to, size_t size) {
    return ask_about_file(READ, file, (uintptr_t)to, size) == 0;
}

void file_write(int file, const void *from, size_t size) {
    if (ask_about_file(WRITE, file, (uintptr_t)from, size)) ask_host(EXIT, FAILURE);
}

static void on_fault(void) { ask_host(EXIT, FAILURE); }

void on_reset(void) {
    COPROCESSOR_ACCESS |= 0xF << 20; /* the floating-point unit starts switched off */
    __asm__ volatile("dsb; isb" ::: "memory");
    memcpy(data_start, data_in_flash, data_end - data_start);
    memset(bss_start, 0, bss_end - bss_start);
    COUNTER_RELOAD = COUNTER_MASK;
    COUNTER_CONTROL = 5; /* on, with the processor's clock and no interrupt */
    ask_host(EXIT, main() == 0 ? SUCCESS : FAILURE);
}

/* Other faults are switched off, so they arrive as a hard one. */
__attribute__((used, section(".vectors"))) static const struct {
    char *stack;
    void (*reset)(void), (*non_maskable)(void), (*hard_fault)(void);
} vectors = {stack_end, on_reset, on_fault, on_fault};
