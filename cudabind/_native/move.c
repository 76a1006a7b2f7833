/* Copies between pageable memory and the pinned ring, on the helper threads. */

#include <stdint.h>
#include <string.h>

#include "backend.h"
#include "extension.h"
#include "pool.h"

enum { LINE = 64, PAGE = 4096, PAGES = 4, SHARE_BYTES = 64 << 10 };

#ifdef __SSE2__
#include <emmintrin.h>

/* Writes past the cache. Reads several pages by turns, since the hardware prefetches within a page only. */
static void copy_uncached(char *dst, const char *src, size_t nbytes) {
    size_t head = -(uintptr_t)dst % LINE, done = head < nbytes ? head : nbytes;
    memcpy(dst, src, done);
    for (; done + PAGES * PAGE <= nbytes; done += PAGES * PAGE)
        for (size_t line = done; line < done + PAGE; line += LINE)
            for (size_t at = line; at < line + PAGES * PAGE; at += PAGE) {
                __builtin_prefetch(src + at + 4 * LINE);
                for (size_t i = at; i < at + LINE; i += sizeof(__m128i))
                    _mm_stream_si128((void *)(dst + i), _mm_loadu_si128((const void *)(src + i)));
            }
    memcpy(dst + done, src + done, nbytes - done);
    _mm_sfence();
}
#else
#define copy_uncached memcpy
#endif

typedef struct {
    char *dst;
    const char *src;
    int64_t nbytes;
    int uncached;
} move;

/* Shares meet at the destination's cache lines, so that each is whole pages' worth. */
static int64_t edge(const move *it, int64_t offset) {
    return offset && offset < it->nbytes ? offset - (int64_t)((uintptr_t)it->dst % LINE) : offset;
}

static void copy_share(const void *argument, int64_t first, int64_t end) {
    const move *it = argument;
    first = edge(it, first), end = edge(it, end);
    if (it->uncached)
        copy_uncached(it->dst + first, it->src + first, end - first);
    else
        memcpy(it->dst + first, it->src + first, end - first);
}

void cb_stage(uintptr_t pinned, const char *pageable, size_t nbytes, int threads, int uncached) {
    cb_share(copy_share, &(move){(char *)pinned, pageable, nbytes, uncached}, nbytes, SHARE_BYTES, threads, 1);
}

void cb_unstage(char *pageable, uintptr_t pinned, size_t nbytes, int threads, int uncached) {
    cb_share(copy_share, &(move){pageable, (char *)pinned, nbytes, uncached}, nbytes, SHARE_BYTES, threads, 1);
}

typedef struct {
    const int64_t *dsts, *srcs, *sizes;
} moves;

static void move_share(const void *argument, int64_t first, int64_t end) {
    const moves *it = argument;
    for (int64_t i = first; i < end; i++) memcpy((void *)it->dsts[i], (void *)it->srcs[i], it->sizes[i]);
}

void cb_move_many(const int64_t *table, int64_t count, int threads) {
    moves it = {table, table + count, table + 2 * count};
    cb_share(move_share, &it, count, count / (8 * threads) + 1, threads, 1);
}
