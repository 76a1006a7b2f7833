/* Gathers rows on the helper threads. */

#include <stdint.h>
#include <string.h>

#include "extension.h"
#include "pool.h"

#define SHARE_BYTES (16 << 10) /* what a thread takes at a time */

typedef struct {
    const cb_field *fields, *fields_end;
    const int64_t *rows;
} gather;

static void copy_rows(cb_field field, const int64_t *rows, int64_t first, int64_t end) {
    /* Shuffled rows miss the cache and the TLB: let those misses overlap. */
    for (int64_t i = first; i < end; i++) __builtin_prefetch(field.src + rows[i] * field.src_stride);
    for (int64_t i = first; i < end; i++)
        memcpy(field.dst + i * field.row_bytes, field.src + rows[i] * field.src_stride, field.row_bytes);
}

static void copy_fields(const void *argument, int64_t first, int64_t end) {
    const gather *all = argument;
    for (const cb_field *field = all->fields; field < all->fields_end; field++)
        copy_rows(*field, all->rows, first, end);
}

static int overlaps(cb_field out, cb_field in, int64_t src_rows, int64_t count) {
    int64_t last = (src_rows - 1) * in.src_stride;
    const char *low = in.src + (last < 0 ? last : 0);
    const char *high = in.src + (last > 0 ? last : 0) + in.row_bytes;
    return count && out.row_bytes && in.row_bytes && out.dst < high &&
           low < out.dst + count * out.row_bytes;
}

int64_t cb_gather(const cb_field *fields, int field_count, int64_t src_rows, const int64_t *rows,
                  int64_t count, int threads) {
    for (int64_t i = 0; i < count; i++)
        if (rows[i] < 0 || rows[i] >= src_rows) return i;
    int64_t row_bytes = 0;
    for (int i = 0; i < field_count; i++) {
        for (int j = 0; j < field_count; j++)
            if (overlaps(fields[i], fields[j], src_rows, count)) return CB_OVERLAP;
        row_bytes += fields[i].row_bytes;
    }
    if (!row_bytes) return CB_GATHERED;
    gather all = {fields, fields + field_count, rows};
    cb_share(copy_fields, &all, count, SHARE_BYTES / row_bytes + 1, threads, 0);
    return CB_GATHERED;
}
