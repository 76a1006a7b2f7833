/* Gathers rows with a process-wide pool of helper threads, which start on demand and sleep when
   idle. The caller works too, so a gather finishes even if no helper turns up. */

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

#include "extension.h"

#define SHARE_BYTES (16 << 10) /* what a thread takes at a time */

typedef struct job {
    const cb_field *fields, *fields_end;
    const int64_t *rows;
    int64_t count, share;
    _Atomic int64_t taken;
    atomic_int helping;
    int openings;     /* guarded by `lock` */
    struct job *next; /* likewise */
} job;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER;
static job *jobs;
static int helpers;

static void copy_rows(cb_field field, const int64_t *rows, int64_t first, int64_t end) {
    /* Shuffled rows miss the cache and the TLB: let those misses overlap. */
    for (int64_t i = first; i < end; i++) __builtin_prefetch(field.src + rows[i] * field.src_stride);
    for (int64_t i = first; i < end; i++)
        memcpy(field.dst + i * field.row_bytes, field.src + rows[i] * field.src_stride, field.row_bytes);
}

static void work(job *job) {
    for (int64_t first; (first = atomic_fetch_add(&job->taken, job->share)) < job->count;) {
        int64_t end = first + job->share < job->count ? first + job->share : job->count;
        for (const cb_field *field = job->fields; field < job->fields_end; field++)
            copy_rows(*field, job->rows, first, end);
    }
}

static void *help(void *unused) {
    for (;;) {
        job *open;
        pthread_mutex_lock(&lock);
        for (;;) {
            for (open = jobs; open && !open->openings; open = open->next) {}
            if (open) break;
            pthread_cond_wait(&posted, &lock);
        }
        open->openings--;
        open->helping++;
        pthread_mutex_unlock(&lock);
        work(open);
        open->helping--; /* the last touch: the job lives on its caller's stack */
    }
    return unused;
}

static void forget_helpers(void) {
    pthread_mutex_init(&lock, NULL);
    pthread_cond_init(&posted, NULL);
    jobs = NULL;
    helpers = 0;
}

__attribute__((constructor)) static void survive_forks(void) {
    pthread_atfork(NULL, NULL, forget_helpers);
}

static void start_helpers(int wanted) {
    /* Helpers inherit this mask, so that Ctrl-C goes to a thread that can act on it. */
    sigset_t all, saved;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    for (pthread_t thread; helpers < wanted && !pthread_create(&thread, NULL, help, NULL); helpers++)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
}

static void work_with_helpers(job *mine, int wanted) {
    pthread_mutex_lock(&lock);
    if (helpers < wanted) start_helpers(wanted);
    mine->openings = wanted;
    mine->next = jobs;
    jobs = mine;
    pthread_mutex_unlock(&lock);
    for (int i = 0; i < wanted; i++) pthread_cond_signal(&posted);

    work(mine);

    pthread_mutex_lock(&lock);
    job **link = &jobs;
    while (*link != mine) link = &(*link)->next;
    *link = mine->next;
    pthread_mutex_unlock(&lock);
    while (mine->helping) sched_yield();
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
    job mine = {.fields = fields, .fields_end = fields + field_count, .rows = rows, .count = count,
                .share = SHARE_BYTES / row_bytes + 1};
    if (threads > 1)
        work_with_helpers(&mine, threads - 1);
    else
        work(&mine);
    return CB_GATHERED;
}
