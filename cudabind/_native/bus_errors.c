/* A read past the end of a mapped file raises SIGBUS, and another process may truncate the file at any time.
   The handler is in place only during such reads, so the program's own, or faulthandler's, stays its own. */

#include "bus_errors.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>

typedef struct {
    cb_task *task;
    const void *argument;
    atomic_int failed;
} guarded_task;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int readers; /* guarded by `lock` */
static struct sigaction previous;
static _Thread_local sigjmp_buf *volatile way_out;

static void on_bus_error(int number, siginfo_t *info, void *context) {
    int is_fault = info->si_code > 0; /* and not sent by kill */
    if (is_fault && way_out) siglongjmp(*way_out, 1);
    /* Not ours. A fault comes again on return. The default comes next, should that handler pass it back. */
    sigaction(SIGBUS, &previous, NULL);
    previous = (struct sigaction){.sa_handler = SIG_DFL};
    if (!is_fault) raise(SIGBUS);
}

static void install(void) {
    /* SA_NODEFER, so that the jump need not restore the signal mask, which takes a system call to save. */
    struct sigaction ours = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_NODEFER};
    struct sigaction found;
    sigaction(SIGBUS, &ours, &found);
    if (found.sa_sigaction != on_bus_error) previous = found;
}

static void uninstall(void) {
    struct sigaction found;
    sigaction(SIGBUS, &previous, &found);
    if (found.sa_sigaction != on_bus_error) sigaction(SIGBUS, &found, NULL); /* set meanwhile */
}

static void forget_readers(void) {
    pthread_mutex_init(&lock, NULL);
    if (readers) uninstall();
    readers = 0;
}

__attribute__((constructor)) static void survive_forks(void) {
    pthread_atfork(NULL, NULL, forget_readers);
}

static void run_guarded(const void *argument, int64_t first, int64_t end) {
    guarded_task *guarded = (guarded_task *)argument;
    sigjmp_buf here;
    if (sigsetjmp(here, 0)) {
        guarded->failed = 1;
    } else {
        way_out = &here;
        guarded->task(guarded->argument, first, end);
    }
    way_out = NULL;
}

int cb_share_mapped(cb_task *task, const void *argument, int64_t count, int64_t share, int threads) {
    guarded_task guarded = {task, argument};
    pthread_mutex_lock(&lock);
    if (!readers++) install();
    pthread_mutex_unlock(&lock);
    cb_share(run_guarded, &guarded, count, share, threads, 1);
    pthread_mutex_lock(&lock);
    if (!--readers) uninstall();
    pthread_mutex_unlock(&lock);
    return !guarded.failed;
}
