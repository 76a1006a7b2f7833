/* DLPack capsules. Their deleters are C, since a consumer may call them on any thread, with or
   without the GIL, and after the interpreter has gone. */

#include <Python.h>
#include <stdint.h>
#include <stdlib.h>

#include "extension.h"

typedef struct legacy {
    cb_tensor tensor;
    void *owner;
    void (*deleter)(struct legacy *);
} legacy;

typedef struct versioned {
    uint32_t major, minor;
    void *owner;
    void (*deleter)(struct versioned *);
    uint64_t flags;
    cb_tensor tensor;
} versioned;

typedef struct {
    union {
        legacy legacy;
        versioned versioned;
    };
    int64_t extents[]; /* the shape, then the strides */
} export;

static const char LEGACY[] = "dltensor", VERSIONED[] = "dltensor_versioned";

static void release(void *allocation, PyObject *owner) {
    free(allocation);
    if (!Py_IsInitialized()) return;
    PyGILState_STATE gil = PyGILState_Ensure();
    Py_DECREF(owner);
    PyGILState_Release(gil);
}

static void delete_legacy(legacy *self) { release(self, self->owner); }
static void delete_versioned(versioned *self) { release(self, self->owner); }

/* A consumer renames the capsule and takes over the duty to call the deleter. */
static void delete_unconsumed(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, LEGACY))
        delete_legacy(PyCapsule_GetPointer(capsule, LEGACY));
    else if (PyCapsule_IsValid(capsule, VERSIONED))
        delete_versioned(PyCapsule_GetPointer(capsule, VERSIONED));
}

int cb_export(uintptr_t out, uintptr_t owner, int is_versioned, uint64_t flags, uintptr_t data,
              int device_type, int device_id, int type_code, int bits, int ndim, const int64_t *shape) {
    export *self = malloc(sizeof(export) + 2 * ndim * sizeof(int64_t));
    if (!self) return -1;
    cb_tensor described = {(void *)data, device_type, device_id, ndim, type_code, bits, 1,
                           self->extents, self->extents + ndim, 0};
    for (int64_t axis = ndim - 1, stride = 1; axis >= 0; stride *= shape[axis--]) {
        described.shape[axis] = shape[axis];
        described.strides[axis] = stride;
    }
    if (is_versioned)
        self->versioned = (versioned){1, 3, (void *)owner, delete_versioned, flags, described};
    else
        self->legacy = (legacy){described, (void *)owner, delete_legacy};

    int result = -1;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *capsule = PyCapsule_New(self, is_versioned ? VERSIONED : LEGACY, delete_unconsumed);
    if (capsule) {
        Py_INCREF((PyObject *)owner);
        result = PyList_Append((PyObject *)out, capsule);
        Py_DECREF(capsule);
    } else {
        free(self);
    }
    if (result) PyErr_Clear();
    PyGILState_Release(gil);
    return result;
}

/* The capsule keeps its name, so that it still calls the producer's deleter when it is dropped. */
const cb_tensor *cb_import(uintptr_t capsule, uint64_t *flags) {
    const cb_tensor *found = NULL;
    PyGILState_STATE gil = PyGILState_Ensure();
    if (PyCapsule_IsValid((PyObject *)capsule, LEGACY)) {
        found = &((legacy *)PyCapsule_GetPointer((PyObject *)capsule, LEGACY))->tensor;
    } else if (PyCapsule_IsValid((PyObject *)capsule, VERSIONED)) {
        versioned *managed = PyCapsule_GetPointer((PyObject *)capsule, VERSIONED);
        if (managed->major == 1) {
            *flags = managed->flags;
            found = &managed->tensor;
        }
    }
    PyGILState_Release(gil);
    return found;
}
