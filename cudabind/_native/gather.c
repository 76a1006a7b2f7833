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
    char *dst;
    const char *src;
    const int64_t *rows;
    int64_t count, src_stride;
    size_t row_bytes;
    _Atomic int64_t taken;
    atomic_int helping;
    int openings;     /* guarded by `lock` */
    struct job *next; /* likewise */
} job;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER;
static job *jobs;
static int helpers;

static void work(job *job) {
    int64_t share = SHARE_BYTES / job->row_bytes + 1, first;
    while ((first = atomic_fetch_add(&job->taken, share)) < job->count) {
        int64_t end = first + share < job->count ? first + share : job->count;
        /* Shuffled rows miss the cache and the TLB: let those misses overlap. */
        for (int64_t i = first; i < end; i++)
            __builtin_prefetch(job->src + job->rows[i] * job->src_stride);
        for (int64_t i = first; i < end; i++)
            memcpy(job->dst + i * job->row_bytes, job->src + job->rows[i] * job->src_stride,
                   job->row_bytes);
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

int64_t cb_gather(uintptr_t dst, uintptr_t src, int64_t src_rows, int64_t src_stride,
                  const int64_t *rows, int64_t count, size_t row_bytes, int threads) {
    for (int64_t i = 0; i < count; i++)
        if (rows[i] < 0 || rows[i] >= src_rows) return i;
    if (!row_bytes) return -1;
    job mine = {.dst = (char *)dst, .src = (const char *)src, .rows = rows, .count = count,
                .src_stride = src_stride, .row_bytes = row_bytes};
    if (threads > 1)
        work_with_helpers(&mine, threads - 1);
    else
        work(&mine);
    return -1;
}
