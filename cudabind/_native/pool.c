/* A process-wide pool of helper threads, which start on demand and sleep when idle. The caller works
   too, so a job finishes even if no helper turns up. */

#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

/* Waking a thread takes about as long as its part of a chunk, above all in a virtual machine. */
#define LINGER_SECONDS 300e-6
#define LOCK_TRIES 1000

typedef struct job {
    cb_task *task;
    const void *argument;
    int64_t count, share;
    int linger;
    _Atomic int64_t taken;
    atomic_int helping;
    int openings;     /* guarded by `lock` */
    struct job *next; /* likewise */
} job;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER;
static job *jobs;
static int helpers, sleepers;
static atomic_uint postings;

double cb_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Lingering helpers arrive together, and must not put each other to sleep. */
static void take_lock(void) {
    for (int i = 0; i < LOCK_TRIES; i++)
        if (!pthread_mutex_trylock(&lock)) return;
    pthread_mutex_lock(&lock);
}

static void work(job *job) {
    for (int64_t first; (first = atomic_fetch_add(&job->taken, job->share)) < job->count;)
        job->task(job->argument, first, first + job->share < job->count ? first + job->share : job->count);
}

static void *help(void *unused) {
    for (;;) {
        job *open;
        take_lock();
        for (;;) {
            for (open = jobs; open && !open->openings; open = open->next) {}
            if (open) break;
            sleepers++;
            pthread_cond_wait(&posted, &lock);
            sleepers--;
        }
        open->openings--;
        open->helping++;
        unsigned seen = postings;
        int linger = open->linger;
        pthread_mutex_unlock(&lock);
        work(open);
        open->helping--; /* the last touch: the job lives on its caller's stack */
        if (linger)
            for (double end = cb_now() + LINGER_SECONDS; postings == seen && cb_now() < end;) sched_yield();
    }
    return unused;
}

static void forget_helpers(void) {
    pthread_mutex_init(&lock, NULL);
    pthread_cond_init(&posted, NULL);
    jobs = NULL;
    helpers = sleepers = 0;
}

__attribute__((constructor)) static void survive_forks(void) {
    pthread_atfork(NULL, NULL, forget_helpers);
}

static void start_helpers(int wanted) {
    /* Helpers inherit this mask, so that Ctrl-C goes to a thread that can act on it. */
    sigset_t all, saved;
    sigfillset(&all);
    sigdelset(&all, SIGBUS); /* which would kill the process if it were blocked: see bus_errors.c */
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    for (pthread_t thread; helpers < wanted && !pthread_create(&thread, NULL, help, NULL); helpers++)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
}

void cb_share(cb_task *task, const void *argument, int64_t count, int64_t share, int threads, int linger) {
    job mine = {.task = task, .argument = argument, .count = count, .share = share, .linger = linger,
                .openings = threads - 1};
    if (threads <= 1) {
        work(&mine);
        return;
    }
    take_lock();
    if (helpers < mine.openings) start_helpers(mine.openings);
    int to_wake = mine.openings - (jobs ? 0 : helpers - sleepers); /* those awake will come anyway */
    mine.next = jobs;
    jobs = &mine;
    postings++;
    pthread_mutex_unlock(&lock);
    for (int i = 0; i < to_wake; i++) pthread_cond_signal(&posted);

    work(&mine);

    take_lock();
    job **link = &jobs;
    while (*link != &mine) link = &(*link)->next;
    *link = mine.next;
    pthread_mutex_unlock(&lock);
    while (mine.helping) sched_yield();
}
