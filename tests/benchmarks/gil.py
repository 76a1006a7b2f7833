"""Measures the part of the time in which any Python thread holds the GIL."""

import ctypes
import hashlib
import subprocess
import threading
import time

# At odd moments it asks for the GIL. A free one comes at once, and a held one only after a sleep.
_SOURCE = r"""
#include <stdlib.h>
#include <time.h>
void* PyEval_SaveThread(void);
void PyEval_RestoreThread(void*);

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

double held_part(volatile int* stop) {
    long samples = 0, held = 0;
    void* state = PyEval_SaveThread();
    while (!*stop) {
        for (double until = now() + (100 + rand() % 400) * 1e-6; now() < until;) {}
        double asked = now();
        PyEval_RestoreThread(state);
        held += now() - asked > 2e-6, samples++;
        state = PyEval_SaveThread();
    }
    PyEval_RestoreThread(state);
    return (double)held / samples;
}
"""


def build(folder):
    (source := folder / "gil.c").write_text(_SOURCE)
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library := folder / "gil.so"], check=True)
    return str(library)


def microseconds_held(library, take_steps, count):
    probe, stop, parts = ctypes.PyDLL(library).held_part, ctypes.c_int(0), []
    probe.restype = ctypes.c_double
    thread = threading.Thread(target=lambda: parts.append(probe(ctypes.byref(stop))))
    thread.start()
    try:
        began = time.perf_counter()
        take_steps(count)
        step = (time.perf_counter() - began) / count * 1e6
    finally:
        stop.value = 1
        thread.join()
    return {"held": parts[0] * step, "step": step}


def hold_for_30_microseconds(count):
    data = bytes(60_000)
    for _ in range(count):
        end = time.perf_counter() + 30e-6
        while time.perf_counter() < end:
            pass
        hashlib.sha512(data)  # which releases it
