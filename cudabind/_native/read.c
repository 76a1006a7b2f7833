/* Reads pieces of a file on the helper threads, out of a mapping or by system calls. */

#define _GNU_SOURCE
#include <errno.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backend.h"
#include "bus_errors.h"
#include "extension.h"
#include "pool.h"

enum { POPULATE_READ = 22 /* MADV_POPULATE_READ, which older headers lack */, LEAST_POPULATED = 128 << 10 };

typedef struct {
    const cb_reading *it;
    int64_t lead; /* items before the first byte, whose share unmaps */
    atomic_int error;
} job;

static void advise(const char *mapping, int64_t start, int64_t end, int advice) {
    start -= start % getpagesize();
    madvise((char *)mapping + start, end - start, advice);
}

static int read_piece(const cb_reading *it, char *dst, int64_t offset, int64_t nbytes) {
    if (it->mapping) { /* One call maps the pages far sooner than their faults would. */
        if (nbytes >= LEAST_POPULATED) advise(it->mapping, offset, offset + nbytes, POPULATE_READ);
        memcpy(dst, it->mapping + offset, nbytes);
        return 0;
    }
    while (nbytes) {
        ssize_t got = pread(it->file, dst, nbytes, offset);
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) return got ? errno : EIO;
        dst += got, offset += got, nbytes -= got;
    }
    return 0;
}

static void read_share(const void *argument, int64_t first, int64_t end) {
    job *own = (job *)argument;
    const cb_reading *it = own->it;
    if (first < own->lead) return advise(it->mapping, it->unmap_from, it->unmap_to, MADV_DONTNEED);
    first -= own->lead, end -= own->lead;
    const int64_t *offsets = it->table + it->count, *ends = offsets + it->count;
    int64_t piece = 0;
    for (int64_t last = it->count - 1; piece < last;) {
        int64_t middle = (piece + last) / 2;
        if (ends[middle] > first) last = middle; else piece = middle + 1;
    }
    for (; first < end && !own->error; first = ends[piece++]) {
        int64_t skipped = first - (piece ? ends[piece - 1] : 0), stop = ends[piece] < end ? ends[piece] : end;
        int error = read_piece(it, (char *)it->table[piece] + skipped, offsets[piece] + skipped, stop - first);
        if (error) own->error = error;
    }
}

int cb_read(const cb_reading *it, int64_t share, int threads) {
    job own = {it, it->unmap_to ? share : 0};
    int64_t count = own.lead + it->table[3 * it->count - 1];
    if (!it->mapping) cb_share(read_share, &own, count, share, threads, 0);
    else if (!cb_share_mapped(read_share, &own, count, share, threads)) return EIO;
    return own.error;
}
