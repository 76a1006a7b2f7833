/* The two types that Python cannot express. */

#include <Python.h>
#include <stdint.h>
#include <structmember.h>

#include "extension.h"

/* Resource(value, notify, claim) calls notify(claim) when it is deallocated. A finalizer or a weak
   reference would fire too early in a cycle, whose other finalizers may still use the resource. */
typedef struct {
    PyObject_HEAD
    PyObject *value, *notify, *claim;
} resource;

static PyObject *resource_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *claim = PyTuple_GetItem(args, 2);
    resource *self = claim ? PyObject_New(resource, type) : NULL;
    if (self) {
        self->value = Py_NewRef(PyTuple_GetItem(args, 0));
        self->notify = Py_NewRef(PyTuple_GetItem(args, 1));
        self->claim = Py_NewRef(claim);
    }
    return (PyObject *)self;
}

static void resource_dealloc(resource *self) {
    PyObject *type = (PyObject *)Py_TYPE((PyObject *)self), *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    Py_XDECREF(PyObject_CallFunctionObjArgs(self->notify, self->claim, NULL));
    Py_DECREF(self->value);
    Py_DECREF(self->notify);
    Py_DECREF(self->claim);
    PyErr_Restore(kind, error, traceback);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyMemberDef resource_members[] = {{"value", T_OBJECT_EX, offsetof(resource, value), READONLY}, {NULL}};
static PyType_Slot resource_slots[] = {
    {Py_tp_new, resource_new}, {Py_tp_dealloc, resource_dealloc}, {Py_tp_members, resource_members}, {0}};

/* A subclass of Exporter has the buffer protocol of whatever its _exported_array() returns. */
static int exporter_get(PyObject *self, Py_buffer *view, int flags) {
    view->obj = NULL;
    PyObject *array = PyObject_CallMethod(self, "_exported_array", NULL);
    int result = array ? PyObject_GetBuffer(array, view, flags) : -1;
    Py_XDECREF(array);
    return result;
}

static PyType_Slot exporter_slots[] = {{Py_bf_getbuffer, exporter_get}, {0}};

static PyType_Spec specs[] = {
    {"cudabind._native.Resource", sizeof(resource), 0, Py_TPFLAGS_DEFAULT, resource_slots},
    {"cudabind._native.Exporter", sizeof(PyObject), 0, Py_TPFLAGS_BASETYPE, exporter_slots},
};

void cb_types(uintptr_t out) {
    PyGILState_STATE gil = PyGILState_Ensure();
    for (size_t i = 0; i < sizeof specs / sizeof *specs; i++) {
        PyObject *type = PyType_FromSpec(&specs[i]);
        if (!type || PyList_Append((PyObject *)out, type)) PyErr_WriteUnraisable(NULL);
        Py_XDECREF(type);
    }
    PyGILState_Release(gil);
}
