/* The helper threads that the other files share. */

#pragma once

#include <stdint.h>

typedef void cb_task(const void *argument, int64_t first, int64_t end);

/* Runs `task` over [0, count), `share` items at a time, on at most `threads` threads. With `linger`,
   helpers stay awake a moment afterwards, for a caller that is about to come again. */
void cb_share(cb_task *task, const void *argument, int64_t count, int64_t share, int threads, int linger);

double cb_now(void);
