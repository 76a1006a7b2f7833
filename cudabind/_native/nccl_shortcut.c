/* The checks of comm/operations.py and the packing of comm/nccl_handle.py, for the plainest collectives.
   It changes nothing. comm/shortcut.py does the rest. */

#include "shortcuts.h"

#include "extension.h"
#include "nccl_api.h"

enum { RANK, KIND, SRC, DST, OP, ROOT, STREAM, ARGUMENTS };
enum { RANK_DEVICE, RANK_BATCH, RANK_NUMBER, RANK_SIZE };
enum { TYPE_CODE, OP_CODES };

/* Negative for anything but an int that is not. */
static long small_number(PyObject *number) {
    int overflow;
    return number && PyLong_CheckExact(number) ? PyLong_AsLongAndOverflow(number, &overflow) : -1;
}

/* Whether `whole` is so many times `share`, which lies apart from it or is the part at `index`. */
static int fits(PyObject *share, PyObject *whole, size_t parts, size_t index) {
    size_t start = number_at(share, Buffer__ptr), nbytes = number_at(share, Buffer_nbytes);
    size_t base = number_at(whole, Buffer__ptr), total = number_at(whole, Buffer_nbytes);
    return nbytes && total == parts * nbytes && AT(share, Buffer_dtype) == AT(whole, Buffer_dtype) &&
           (start == base + index * nbytes || start >= base + total || base >= start + nbytes);
}

static int fill_in(cb_nccl_step *step, PyObject *tables, PyObject *const *args, PyObject *dst) {
    PyObject *src = args[SRC], *share = step->kind == REDUCE_SCATTER ? dst : src;
    long rank = small_number(PyTuple_GetItem(args[RANK], RANK_NUMBER)), root = small_number(args[ROOT]);
    long size = small_number(PyTuple_GetItem(args[RANK], RANK_SIZE));
    long parts = step->kind == ALL_GATHER || step->kind == REDUCE_SCATTER ? size : 1;
    if (root < 0 || root >= size || !fits(share, share == src ? dst : src, parts, rank % parts)) return 0;
    step->stream = key_in(LANE(args[STREAM], key));
    step->src = (void *)number_at(src, Buffer__ptr), step->dst = (void *)number_at(dst, Buffer__ptr);
    step->rank = root;
    if (step->kind == BROADCAST || step->kind == ALL_GATHER)
        return step->count = number_at(share, Buffer_nbytes), step->dtype = ncclUint8, 1;
    if (!PyUnicode_CheckExact(args[OP])) return 0;
    step->count = number_at(share, Buffer_size);
    step->op = small_number(PyDict_GetItem(PyTuple_GetItem(tables, OP_CODES), args[OP]));
    PyObject *code = PyObject_CallFunctionObjArgs(PyTuple_GetItem(tables, TYPE_CODE), AT(src, Buffer_dtype), NULL);
    step->dtype = small_number(code);
    Py_XDECREF(code);
    return step->op >= 0 && step->dtype >= 0 && step->dtype < ncclFloat8e4m3;
}

static PyObject *plain_step(PyObject *tables, PyObject *const *args, Py_ssize_t count) {
    if (count != ARGUMENTS || !PyTuple_CheckExact(args[RANK])) Py_RETURN_NONE;
    PyObject *stream = args[STREAM], *src = args[SRC], *dst = args[DST], *result = NULL;
    long kind = small_number(args[KIND]);
    if (dst == Py_None && kind != ALL_GATHER && kind != REDUCE_SCATTER) dst = src;
    if (!Py_IS_TYPE(stream, Stream) || !AT(stream, Stream__resource) || AT(stream, Stream__resource) == Py_None ||
        AT(stream, Stream_device) != PyTuple_GetItem(args[RANK], RANK_DEVICE) ||
        LANE(stream, capture) != Py_None || !is_operand(src, Block_reader, stream) ||
        !is_operand(dst, Block_writer, stream))
        Py_RETURN_NONE;
    /* Held first, since what follows may run any Python code, and another thread may close them. */
    PyObject *read = Py_NewRef(AT(src, Buffer__block)), *written = Py_NewRef(AT(dst, Buffer__block));
    PyObject *resource = Py_NewRef(AT(stream, Stream__resource)), *blank = PyTuple_GetItem(args[RANK], RANK_BATCH);
    PyObject *packed = PyBytes_FromStringAndSize(PyBytes_AsString(blank), PyBytes_Size(blank));
    cb_nccl_step *step = packed ? ((cb_nccl_batch *)PyBytes_AsString(packed))->steps : NULL;
    if (step && (step->kind = kind, fill_in(step, tables, args, dst)) &&
        !call_packed(LANE(stream, calls), CAPTURING, Py_NewRef(LANE(stream, key)), NULL, NULL))
        result = PyTuple_Pack(4, read, written, resource, packed);
    Py_XDECREF(packed);
    Py_DECREF(resource);
    Py_DECREF(written);
    Py_DECREF(read);
    return result || PyErr_Occurred() ? result : Py_NewRef(Py_None);
}

void cb_nccl_shortcut(uintptr_t out, uintptr_t tables) {
    static PyMethodDef method = {"plain_step", (PyCFunction)plain_step, METH_FASTCALL};
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *function = PyCFunction_New(&method, (PyObject *)tables);
    if (!function || PyList_Append((PyObject *)out, function)) PyErr_WriteUnraisable(NULL);
    Py_XDECREF(function);
    PyGILState_Release(gil);
}
