/* Has the system back memory with pages, on the helper threads. */

#define _GNU_SOURCE
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>

#include "backend.h"
#include "extension.h"
#include "pool.h"

enum { PAGE = 4096, COLLAPSE = 25 /* MADV_COLLAPSE, which older headers lack */ };

typedef struct {
    uintptr_t base, start; /* the base is at a huge page's edge, so that no two threads wait for one page */
} pages;

static void touch(uintptr_t start, uintptr_t end, size_t step) {
    for (uintptr_t at = start; at < end; at += step) __atomic_fetch_or((volatile char *)at, 0, __ATOMIC_RELAXED);
}

static void touch_share(const void *argument, int64_t first, int64_t end) {
    const pages *it = argument;
    touch(first ? it->base + first : it->start, it->base + end, PAGE);
}

void cb_touch(uintptr_t address, size_t nbytes, int threads) {
    pages it = {address - address % CB_HUGE_PAGE, address};
    cb_share(touch_share, &it, address + nbytes - it.base, CB_HUGE_PAGE, threads, 0);
}

/* Systems give shared memory huge pages only when they are told to collapse it, which needs a page in each. */
static void collapse_share(const void *base, int64_t first, int64_t end) {
    touch((uintptr_t)base + first, (uintptr_t)base + end, CB_HUGE_PAGE);
    madvise((char *)base + first, end - first, COLLAPSE);
    touch((uintptr_t)base + first, (uintptr_t)base + end, PAGE);
}

uintptr_t cb_map_shared(size_t nbytes, int threads) {
    char *room = mmap(NULL, nbytes + CB_HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) return 0;
    size_t before = -(uintptr_t)room % CB_HUGE_PAGE;
    char *base = room + before;
    if (mmap(base, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED) {
        munmap(room, nbytes + CB_HUGE_PAGE);
        return 0;
    }
    if (before) munmap(room, before);
    munmap(base + nbytes, CB_HUGE_PAGE - before);
    madvise(base, nbytes, MADV_HUGEPAGE);
    cb_share(collapse_share, base, nbytes, (nbytes / threads / CB_HUGE_PAGE / 2 + 1) * CB_HUGE_PAGE, threads, 0);
    return (uintptr_t)base;
}

int cb_memory_file(void) { return memfd_create("cudabind", MFD_CLOEXEC); }

uintptr_t cb_map_file(int file, size_t nbytes) {
    void *base = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    return base == MAP_FAILED ? 0 : (uintptr_t)base;
}

void cb_unmap(uintptr_t address, size_t nbytes) { munmap((void *)address, nbytes); }
