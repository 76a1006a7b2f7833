# cython: language_level=3, annotation_typing=False, nonecheck=True, auto_pickle=False
"""Streams, events and buffers, and the one path by which every operation reaches a back end.

It is one module, so that its classes share their fields in C. Each included file has one job.
Cython code gives up the GIL only around a back end's call, and where it calls or drops a Python object.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_Clear
from cpython.long cimport PyLong_AsLongAndOverflow
from cpython.number cimport PyNumber_Index
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport Py_INCREF, PyObject
from cpython.slice cimport PySlice_GetIndicesEx
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcmp, memcpy, memset

import itertools
import threading
import weakref
from collections import Counter, deque
from copy import copy as copied
from functools import partial
from math import prod as product
from types import CoroutineType, GeneratorType

import numpy as np
from numpy.lib.array_utils import byte_bounds

from cudabind import errors
from cudabind._backends import protocol
from cudabind._backends.cuda import driver
from cudabind._backends.host.memory import array_at, bounds
from cudabind._engine import frameworks, observers, strict, values, waits
from cudabind._engine.clock import running_time
from cudabind._native import ffi, lib
from cudabind.errors import CaptureError, Closed, Error, OutOfMemory


cdef extern from "Python.h":
    Py_ssize_t reference_count "Py_REFCNT"(PyObject*)
    void release_reference "Py_DECREF"(PyObject*)
    bint Py_IsInitialized() nogil
    int PyFloat_Pack2(double, char*, int) except -1
    int PyFloat_Pack4(double, char*, int) except -1
    int PyList_SetSlice(object, Py_ssize_t, Py_ssize_t, PyObject*) except -1


cdef object policy = None
cdef list observed = observers.active  # empty while there is no observer
cdef object ndarray = np.ndarray
cdef object WorkFailed = errors.WorkFailed
cdef double SPIN_SECONDS = protocol.SPIN_SECONDS
cdef uintptr_t LEGACY_STREAM = protocol.LEGACY_STREAM
cdef uintptr_t PER_THREAD_STREAM = protocol.PER_THREAD_STREAM


def set_policy(given):
    """Give the engine the Python above it, which has the routes, the captures and the slow ways to memory."""
    global policy
    policy = given


include "resources.pxi"
include "cache.pxi"
include "backend.pxi"
include "device_state.pxi"
include "layout.pxi"
include "storage.pxi"
include "buffer.pxi"
include "strides.pxi"
include "pending.pxi"
include "reports.pxi"
include "stream_state.pxi"
include "enqueue.pxi"
include "event.pxi"
include "stream.pxi"
include "graph.pxi"
include "ring.pxi"
include "copy.pxi"
include "gather.pxi"
include "launch.pxi"
include "collective.pxi"
include "nccl.pxi"
include "dlpack.pxi"
include "importer.pxi"
include "exporter.pxi"
include "sequence.pxi"
include "spans.pxi"
