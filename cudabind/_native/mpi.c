/* Ends an MPI that cudabind has started. Only C is told the status with which a process exits. */

#define _GNU_SOURCE
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#include "extension.h"

static int (*mpi_finalized)(int *), (*mpi_finalize)(void);
static pid_t starter;

/* MPI_Finalize waits for all ranks. A failed rank must not, or mpirun would never end the job. */
static void finalize_after_success(int status, void *unused) {
    int done;
    if (!status && getpid() == starter && !mpi_finalized(&done) && !done) mpi_finalize();
}

void cb_finalize_mpi_at_exit(uintptr_t finalized, uintptr_t finalize) {
    mpi_finalized = (int (*)(int *))finalized, mpi_finalize = (int (*)(void))finalize, starter = getpid();
    on_exit(finalize_after_success, NULL);
}
