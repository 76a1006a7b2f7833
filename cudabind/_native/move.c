/* Copies between pageable memory and the pinned ring, on the helper threads. */

#include <stdint.h>
#include <string.h>
#include <emmintrin.h>

#include "extension.h"
#include "pool.h"

enum { LINE = 64, PAGE = 4096 };
static int UP = 0, DOWN = 1, SHARE_BYTES = 64 << 10, LINGER = 1;
void cb_tune(int up, int down, int share, int linger) { UP = up, DOWN = down, SHARE_BYTES = share, LINGER = linger; }

typedef struct {
    char *dst;
    const char *src;
    int mode;
} move;

static inline __attribute__((always_inline)) void weave(char *dst, const char *src, size_t nbytes, int streaming, size_t pages) {
    size_t head = -(uintptr_t)dst % LINE, done = head < nbytes ? head : nbytes;
    memcpy(dst, src, done);
    for (; done + pages * PAGE <= nbytes; done += pages * PAGE)
        for (size_t line = done; line < done + PAGE; line += LINE)
            for (size_t at = line; at < line + pages * PAGE; at += PAGE) {
                __builtin_prefetch(src + at + 4 * LINE);
                if (!streaming) __builtin_prefetch(dst + at + 4 * LINE, 1);
                for (size_t i = at; i < at + LINE; i += 16) {
                    __m128i v = _mm_loadu_si128((const void *)(src + i));
                    if (streaming) _mm_stream_si128((void *)(dst + i), v);
                    else _mm_store_si128((void *)(dst + i), v);
                }
            }
    memcpy(dst + done, src + done, nbytes - done);
    _mm_sfence();
}

static void copy(const void *argument, int64_t first, int64_t end) {
    const move *it = argument;
    if (first) first -= (uintptr_t)(it->dst + first) % LINE;
    char *dst = it->dst + first; const char *src = it->src + first; size_t n = end - first;
    switch (it->mode) {
    case 0: memcpy(dst, src, n); break;
    case 1: weave(dst, src, n, 1, 4); break;
    case 2: weave(dst, src, n, 0, 4); break;
    case 3: weave(dst, src, n, 1, 8); break;
    case 4: weave(dst, src, n, 0, 8); break;
    }
}

void cb_stage(uintptr_t pinned, const char *pageable, size_t nbytes, int threads) {
    move it = {(char *)pinned, pageable, UP};
    cb_share(copy, &it, nbytes, SHARE_BYTES, threads, LINGER);
}

void cb_unstage(char *pageable, uintptr_t pinned, size_t nbytes, int threads) {
    move it = {pageable, (const char *)pinned, threads > 1 ? DOWN : 0};
    cb_share(copy, &it, nbytes, SHARE_BYTES, threads, LINGER);
}
