/* Reads mapped files without the risk of SIGBUS. */

#include "pool.h"

/* As cb_share, for a task that takes no locks. Returns 0 if a page of a mapping could not be read. */
int cb_share_mapped(cb_task *task, const void *argument, int64_t count, int64_t share, int threads);
