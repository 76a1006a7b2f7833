/* Shortcuts for the hottest methods of core. Each does what its Python method does, for the plainest
   case only: it checks, packs, makes the back end's packed call and keeps the operands. Every other
   case, and every error, goes to the Python method. Nothing here knows CUDA, so host devices run it too. */

#include "shortcuts.h"

#include <math.h>
#include <stdint.h>
#include <string.h>
#include <structmember.h>

#include "extension.h"

#define METHODS(X)                                                                      \
    X(Block, __init__) X(Device, _buffer) X(Event, done) X(Lane, extend) X(Layouts, of) \
    X(Stream, record) X(Stream, wait) X(Stream, done) X(Stream, copy) X(Stream, launch)

#define DEFINE_CLASS(name) PyTypeObject *name;
#define DEFINE_SLOT(class, name) Py_ssize_t class##_##name;
CLASSES(DEFINE_CLASS)
SLOTS(DEFINE_SLOT)
int cb_observed;
static PyObject *dtype_name, *value_name, *acquire_name, *release_name, *inherit_name;

enum { NOT_READY = 600, MOST_ARGUMENTS = 64, SMALL_UPLOAD = 256 << 10, UNPOLLED = 64 /* as in Trail */ };

/* A shortcut returns its result, or NULL: with an exception to raise, or without one to decline. */

static PyObject *decline(void) {
    PyErr_Clear();
    return NULL;
}

static void set(PyObject *object, Py_ssize_t slot, PyObject *value) {
    PyObject *old = AT(object, slot);
    AT(object, slot) = Py_NewRef(value);
    Py_XDECREF(old);
}

static int set_number(PyObject *object, Py_ssize_t slot, long long value) {
    PyObject *number = PyLong_FromLongLong(value);
    if (number) set(object, slot, number);
    Py_XDECREF(number);
    return number != NULL;
}

long call_packed(PyObject *calls, int which, PyObject *packed, PyObject *program, PyObject *arguments) {
    PyObject *function = PyTuple_GetItem(calls, which), *result = NULL;
    /* cffi's wrappers are entered directly, which saves the interpreter's dispatch. */
    if (packed && PyCFunction_CheckExact(function) && PyCFunction_GetFlags(function) == METH_O)
        result = PyCFunction_GetFunction(function)(PyCFunction_GetSelf(function), packed);
    else if (packed)
        result = PyObject_CallFunctionObjArgs(function, packed, program, arguments, NULL);
    long code = result ? PyLong_AsLong(result) : -1;
    Py_XDECREF(result);
    Py_XDECREF(packed);
    return code;
}

#define PACK(value) PyBytes_FromStringAndSize((const char *)&(value), sizeof(value))

static PyObject *quick_Block___init__(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return NULL;
    set(self, Block_owner, args[0]), set(self, Block_reader, args[1]), set(self, Block_writer, args[2]);
    set(self, Block_fault, Py_None), set(self, Block__declared, Py_None);
    Py_RETURN_NONE;
}

static PyObject *quick_Device__buffer(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    const Py_ssize_t layout[] = {Buffer_shape, Buffer_dtype, Buffer_size, Buffer_nbytes};
    PyObject *buffer = count == 4 && PyTuple_Size(args[2]) == 4 ? PyType_GenericAlloc(Buffer, 0) : NULL;
    if (!buffer) return NULL;
    set(buffer, Buffer_device, self), set(buffer, Buffer__block, args[0]);
    set(buffer, Buffer__ptr, args[1]), set(buffer, Buffer_pinned, args[3]);
    for (int i = 0; i < 4; i++) set(buffer, layout[i], PyTuple_GetItem(args[2], i));
    return buffer;
}

static PyObject *quick_Layouts_of(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return NULL;
    int plain = PyLong_CheckExact(args[0]) || PyTuple_CheckExact(args[0]);
    for (Py_ssize_t axis = PyTuple_CheckExact(args[0]) ? PyTuple_Size(args[0]) : 0; axis--;)
        plain &= PyLong_CheckExact(PyTuple_GetItem(args[0], axis)); /* to a dict, 2.0 is 2 */
    PyObject *key = plain ? PyTuple_Pack(2, args[0], args[1]) : NULL;
    PyObject *layout = key ? Py_XNewRef(PyDict_GetItem(AT(self, Layouts__known), key)) : NULL;
    Py_XDECREF(key);
    return layout;
}

/* Events. A resource is held during each call, since another thread may close its owner meanwhile. */

/* Both are open and of one device, and the stream is not capturing. */
static int is_plain_pair(PyObject *stream, PyObject *event) {
    return Py_IS_TYPE(event, Event) && AT(event, Event__capture) && AT(event, Event__resource) != Py_None &&
           AT(event, Event__calls) == LANE(stream, calls) && AT(stream, Stream__resource) != Py_None &&
           LANE(stream, capture) == Py_None;
}

static long call_on_pair(int which, PyObject *stream, PyObject *event) {
    cb_pair pair = {key_in(LANE(stream, key)), key_in(AT(event, Event__key))};
    PyObject *first = Py_NewRef(AT(stream, Stream__resource)), *second = Py_NewRef(AT(event, Event__resource));
    long code = call_packed(LANE(stream, calls), which, PACK(pair), NULL, NULL);
    Py_DECREF(first);
    Py_DECREF(second);
    return code;
}

static int is_recordable(PyObject *stream, PyObject *event) {
    return is_plain_pair(stream, event) && AT(event, Event__awaited) == Py_False;
}

static PyObject *quick_Stream_record(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 1 || !is_recordable(self, args[0])) return NULL;
    PyObject *event = args[0];
    if (LANE(self, plain) == Py_False) set(event, Event__plain, Py_None);
    /* Looked at again, since another thread may have closed one, or put a collective before the recording. */
    if (call_on_pair(RECORD, self, event) || !is_recordable(self, event)) return NULL;
    /* Dropping these may run any Python code, which must not find the event half changed. */
    PyObject *watches = Py_NewRef(AT(event, Event__watches)), *capture = Py_NewRef(AT(event, Event__capture));
    set(event, Event__watches, LANE(self, watches)), set(event, Event__capture, Py_None);
    set(event, Event__plain, LANE(self, plain) == Py_False ? Py_None : LANE(self, plain));
    Py_DECREF(watches);
    Py_DECREF(capture);
    return Py_NewRef(event);
}

/* Whether any of the watches has not succeeded, and is later than that of its trail in `known`, if given. */
static int has_news(PyObject *watches, PyObject *known) {
    PyObject *trail, *watch;
    if (!PyDict_CheckExact(watches) || (known && !PyDict_CheckExact(known))) return 1;
    for (Py_ssize_t at = 0; PyDict_Next(watches, &at, &trail, &watch);) {
        if (!Py_IS_TYPE(trail, Trail) || !Py_IS_TYPE(watch, Watch)) return 1;
        PyObject *own = known ? PyDict_GetItem(known, trail) : NULL;
        size_t number = PyLong_AsSize_t(PyTuple_GetItem(watch, 1));
        if (number > number_at(trail, Trail_succeeded) && (!own || number > PyLong_AsSize_t(PyTuple_GetItem(own, 1))))
            return 1;
    }
    return 0;
}

static int is_waitable(PyObject *stream, PyObject *event) {
    return is_plain_pair(stream, event) && AT(event, Event__capture) == Py_None &&
           PyDict_CheckExact(AT(event, Event__watches)); /* which it has once it is recorded */
}

static PyObject *quick_Stream_wait(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 1 || !is_waitable(self, args[0]) || call_on_pair(WAIT, self, args[0])) return NULL;
    PyObject *lane = AT(self, Stream__lane), *watches = AT(args[0], Event__watches);
    if (watches == Py_None || !has_news(watches, AT(lane, Lane_watches))) Py_RETURN_NONE;
    Py_INCREF(watches);
    PyObject *result = PyObject_CallMethodObjArgs(lane, inherit_name, watches, NULL);
    Py_DECREF(watches);
    return result;
}

static PyObject *query(PyObject *calls, int which, PyObject *key, PyObject *resource) {
    Py_INCREF(resource);
    long code = call_packed(calls, which, Py_NewRef(key), NULL, NULL);
    Py_DECREF(resource);
    return code && code != NOT_READY ? NULL : PyBool_FromLong(!code);
}

static PyObject *quick_Event_done(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count) return NULL;
    if (AT(self, Event__plain) == Py_None && (AT(self, Event__capture) != Py_None ||
        AT(self, Event__resource) == Py_None || has_news(AT(self, Event__watches), NULL)))
        return NULL;
    return query(AT(self, Event__calls), QUERY_EVENT, AT(self, Event__key), AT(self, Event__resource));
}

static PyObject *quick_Stream_done(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    PyObject *resource = AT(self, Stream__resource);
    if (count || resource == Py_None || LANE(self, plain) == Py_False || PyList_Size(LANE(self, held)))
        return NULL;
    return query(LANE(self, calls), QUERY_STREAM, LANE(self, key), resource);
}

/* Watches */

/* Whether the trail is the lane's only one, and is not due to be polled. */
static int is_plain_trail(PyObject *lane, PyObject *trail) {
    PyObject *watches = AT(lane, Lane_watches);
    return Py_IS_TYPE(trail, Trail) && PyDict_CheckExact(watches) && PyDict_Size(watches) == 1 &&
           PyDict_GetItem(watches, trail) && (number_at(trail, Trail_issued) + 1) % UNPOLLED;
}

/* Lane.extend inside its lock. The trail is looked at again, since it may have changed until then. */
static int extend(PyObject *lane, PyObject *trail, PyObject *event, PyObject *watcher, PyObject *operation) {
    PyObject *handle = PyObject_GetAttr(event, value_name), *number = NULL;
    cb_key stream = key_in(AT(lane, Lane_key));
    cb_pair pair = {stream, {stream.context, handle ? PyLong_AsVoidPtr(handle) : NULL}};
    int recorded = !PyErr_Occurred() && !call_packed(AT(lane, Lane_calls), RECORD, PACK(pair), NULL, NULL);
    /* Making these may run any Python code. None may run from when the watch is made until it is filled. */
    PyObject *entry = recorded ? PyTuple_Pack(2, event, operation) : NULL, *watches = entry ? PyDict_New() : NULL;
    PyObject *watch = watches ? PyType_GenericAlloc(Watch, 5) : NULL;
    int done =
        watch && is_plain_trail(lane, trail) && (number = PyLong_FromSize_t(number_at(trail, Trail_issued) + 1));
    if (done) {
        PyObject *fields[] = {trail, number, watcher, operation, Py_False};
        for (int i = 0; i < 5; i++) PyTuple_SetItem(watch, i, Py_NewRef(fields[i]));
        done = !PyDict_SetItem(watches, trail, watch) && !PyDict_SetItem(AT(trail, Trail__pending), number, entry);
    }
    if (done) set(trail, Trail_issued, number), set(lane, Lane_watches, watches);
    PyObject *made[] = {entry, watch, watches, number, handle};
    for (int i = 0; i < 5; i++) Py_XDECREF(made[i]);
    return done;
}

static PyObject *quick_Lane_extend(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 4 || !is_plain_trail(self, args[0])) return NULL;
    PyObject *lock = Py_NewRef(AT(self, Lane__lock)), *released = NULL, *kind, *error, *trace;
    PyObject *acquired = PyObject_CallMethodObjArgs(lock, acquire_name, NULL);
    int done = acquired && extend(self, args[0], args[1], args[2], args[3]);
    if (acquired) {
        PyErr_Fetch(&kind, &error, &trace);
        released = PyObject_CallMethodObjArgs(lock, release_name, NULL);
        PyErr_Restore(kind, error, trace);
    }
    Py_XDECREF(released);
    Py_XDECREF(acquired);
    Py_DECREF(lock);
    return done ? Py_NewRef(Py_None) : NULL;
}

/* Operations */

/* Stream._enqueue. Takes over the references to `packed` and `blocks`. */
static PyObject *enqueue(PyObject *stream, int which, PyObject *packed, PyObject *blocks, PyObject *program,
                         PyObject *arguments) {
    PyObject *lane = AT(stream, Stream__lane), *resource = AT(stream, Stream__resource), *kind, *error, *trace;
    if (!blocks || resource == Py_None || AT(lane, Lane_capture) != Py_None) {
        Py_XDECREF(packed);
        Py_XDECREF(blocks);
        return NULL;
    }
    Py_INCREF(resource);
    long code = call_packed(AT(lane, Lane_calls), which, packed, program, arguments);
    if (code < 0) PyErr_Fetch(&kind, &error, &trace);
    int lost = PyList_Append(AT(lane, Lane_held), blocks);
    if (code < 0) PyErr_Restore(kind, error, trace);
    if (!lost) Py_DECREF(blocks);
    Py_DECREF(resource);
    if (code || lost) return NULL;
    long left = PyLong_AsLong(AT(lane, Lane_until_sweep)) - 1;
    if (left <= 0) return PyObject_CallMethod(lane, "sweep", NULL);
    return set_number(lane, Lane_until_sweep, left) ? Py_NewRef(Py_None) : NULL;
}

/* staging.from_array, for a small C-contiguous array that fits in the ring's shared slot. */
static PyObject *upload(PyObject *stream, PyObject *dst, PyObject *array, cb_copy_call copy) {
    if (copy.nbytes > SMALL_UPLOAD || AT(dst, Buffer_pinned) == Py_True) return NULL;
    PyObject *dtype = PyObject_GetAttr(array, dtype_name), *ring = LANE(stream, ring), *blocks = NULL;
    int alike = dtype == AT(dst, Buffer_dtype);
    Py_XDECREF(dtype);
    if (!alike || AT(stream, Stream__resource) == Py_None) return NULL;
    PyObject *resource = Py_NewRef(AT(stream, Stream__resource));
    long capturing = call_packed(LANE(stream, calls), CAPTURING, Py_NewRef(LANE(stream, key)), NULL, NULL);
    Py_DECREF(resource);
    Py_buffer view;
    if (capturing) return NULL;
    if (PyObject_GetBuffer(array, &view, PyBUF_SIMPLE)) return decline();
    PyObject *slot = AT(ring, Ring__shared);
    /* A slot that only the ring holds is free again from its start, which is also still warm. */
    int unused = slot != Py_None && Py_REFCNT(slot) == 1 && Py_REFCNT(AT(slot, Buffer__block)) == 1;
    size_t start = unused ? 0 : number_at(ring, Ring__used), end = start + copy.nbytes;
    if (slot != Py_None && (size_t)view.len == copy.nbytes && end <= number_at(slot, Buffer_nbytes) &&
        is_operand(dst, Block_writer, stream) && set_number(ring, Ring__used, (end + 255) & -256)) {
        copy.src = number_at(slot, Buffer__ptr) + start;
        cb_stage(copy.src, view.buf, copy.nbytes, 1, copy.nbytes >= CB_UNCACHED_UPLOAD);
        /* Held first, since making a tuple may run the collector, and with it any Python code. */
        PyObject *first = Py_NewRef(AT(dst, Buffer__block)), *second = Py_NewRef(AT(slot, Buffer__block));
        blocks = PyTuple_Pack(2, first, second);
        Py_DECREF(first);
        Py_DECREF(second);
    }
    PyBuffer_Release(&view);
    return blocks ? enqueue(stream, COPY, PACK(copy), blocks, NULL, NULL) : NULL;
}

static PyObject *quick_Stream_copy(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !is_operand(args[0], Block_writer, self)) return NULL;
    PyObject *dst = args[0], *src = args[1];
    cb_copy_call copy = {.stream = key_in(LANE(self, key)), .dst = number_at(dst, Buffer__ptr),
                         .nbytes = number_at(dst, Buffer_nbytes)};
    if (!copy.nbytes) return NULL;
    if (Py_IS_TYPE(src, ndarray)) return upload(self, dst, src, copy);
    PyObject *blocks = PyTuple_New(2); /* before the checks, since it may run the collector */
    if (blocks && is_operand(dst, Block_writer, self) && is_operand(src, Block_reader, self)) {
        copy.src = number_at(src, Buffer__ptr);
        if (AT(dst, Buffer_dtype) == AT(src, Buffer_dtype) && number_at(src, Buffer_nbytes) == copy.nbytes &&
            (AT(dst, Buffer_pinned) == Py_False || AT(src, Buffer_pinned) == Py_False) &&
            (copy.dst >= copy.src + copy.nbytes || copy.src >= copy.dst + copy.nbytes)) {
            PyTuple_SetItem(blocks, 0, Py_NewRef(AT(dst, Buffer__block)));
            PyTuple_SetItem(blocks, 1, Py_NewRef(AT(src, Buffer__block)));
            return enqueue(self, COPY, PACK(copy), blocks, NULL, NULL);
        }
    }
    Py_XDECREF(blocks);
    return NULL;
}

/* An int or a tuple of up to three, each from 1 to its limit. Returns their product, or else 0. */
static uint64_t read_extents(PyObject *given, const long most[3], uint32_t out[3]) {
    Py_ssize_t count = PyTuple_CheckExact(given) ? PyTuple_Size(given) : 1;
    uint64_t product = count >= 1 && count <= 3;
    for (int axis = 0; axis < 3 && product; axis++) {
        PyObject *item = axis < count ? given : NULL;
        if (item && PyTuple_CheckExact(given)) item = PyTuple_GetItem(given, axis);
        int overflow;
        long extent = !item ? 1 : PyLong_CheckExact(item) ? PyLong_AsLongAndOverflow(item, &overflow) : 0;
        product *= out[axis] = extent >= 1 && extent <= most[axis] ? extent : 0;
    }
    return product;
}

/* Puts a scalar's bits in the low end of `bits`, as struct.pack would. Returns its width, or else 0. */
static size_t read_scalar(char format, PyObject *value, uint64_t *bits) {
    if (format == '?') return *bits = value == Py_True, PyBool_Check(value);
    if (format == 'd' || format == 'f') {
        double wide = PyFloat_AsDouble(value);
        float narrow = wide;
        if (format == 'd') return memcpy(bits, &wide, 8), 8;
        return memcpy(bits, &narrow, 4), isinf(narrow) == isinf(wide) ? 4 : 0;
    }
    const char *formats = "bBhHiIlL", *found = strchr(formats, format);
    if (!found) return 0;
    int width = 1 << (found - formats) / 2, is_signed = (found - formats) % 2 == 0;
    long long number = *bits = PyLong_AsLongLong(value);
    if (width == 8) return is_signed || number >= 0 ? 8 : 0;
    long long end = 1LL << (8 * width - is_signed);
    return number >= (is_signed ? -end : 0) && number < end ? width : 0;
}

static PyObject *quick_Stream_launch(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    static const long most_blocks[] = {INT32_MAX, 65535, 65535}, most_threads[] = {1024, 1024, 64};
    if (count < 3 || count > 3 + MOST_ARGUMENTS || !Py_IS_TYPE(args[0], Kernel) ||
        !AT(args[0], Kernel__functions))
        return NULL;
    PyObject *kernel = args[0];
    PyObject *function = PyDict_GetItem(AT(kernel, Kernel__functions), AT(self, Stream_device));
    struct {
        cb_launch_call head;
        char arguments[8 * MOST_ARGUMENTS];
    } launch;
    uint64_t threads = read_extents(args[2], most_threads, launch.head.block);
    if (!function || !threads || threads > 1024 || !read_extents(args[1], most_blocks, launch.head.grid) ||
        (count -= 3) != PyBytes_Size(AT(kernel, Kernel__formats)))
        return NULL;
    launch.head.stream = key_in(LANE(self, key));
    launch.head.function = PyLong_AsVoidPtr(function);
    args += 3;

    PyObject *blocks = PyTuple_New(count), *program = NULL, *arguments = NULL;
    const char *formats = PyBytes_AsString(AT(kernel, Kernel__formats));
    size_t nbytes = 0, width = 1;
    for (Py_ssize_t i = 0; blocks && i < count && width; i++) {
        PyObject *value = args[i], *block = Py_None, *dtype = PyTuple_GetItem(AT(kernel, Kernel__dtypes), i);
        uint64_t bits = 0;
        if (formats[i] != 'r' && formats[i] != 'w') {
            width = read_scalar(formats[i], value, &bits);
        } else if (is_operand(value, formats[i] == 'r' ? Block_reader : Block_writer, self) &&
                   (dtype == Py_None || dtype == AT(value, Buffer_dtype))) {
            width = 8, bits = number_at(value, Buffer__ptr), block = AT(value, Buffer__block);
        } else {
            width = value == Py_None ? 8 : 0;
        }
        if (PyErr_Occurred()) width = 0;
        PyTuple_SetItem(blocks, i, Py_NewRef(block));
        while (width && nbytes % width) launch.arguments[nbytes++] = 0;
        memcpy(launch.arguments + nbytes, &bits, width); /* CUDA's hosts are all little-endian */
        nbytes += width;
    }
    if (!width) {
        Py_DECREF(blocks);
        return PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception) ? NULL : decline();
    }
    launch.head.shared_bytes = 0, launch.head.nbytes = nbytes;
    if (!launch.head.function) { /* a twin, which needs the arguments as they were given */
        program = AT(kernel, Kernel__program);
        if (!(arguments = PyTuple_New(count))) Py_CLEAR(blocks);
        for (Py_ssize_t i = 0; arguments && i < count; i++) PyTuple_SetItem(arguments, i, Py_NewRef(args[i]));
    }
    PyObject *packed = PyBytes_FromStringAndSize((const char *)&launch, sizeof launch.head + nbytes);
    PyObject *result = enqueue(self, LAUNCH, packed, blocks, program, arguments);
    Py_XDECREF(arguments);
    return result;
}

/* Installation */

static PyObject *call_python(PyObject *method, PyObject *self, PyObject *const *args, Py_ssize_t count,
                             PyObject *names) {
    PyObject *positional = PyTuple_New(count + 1), *keywords = names ? PyDict_New() : NULL, *result = NULL;
    int ready = positional && (keywords || !names);
    for (Py_ssize_t i = 0; ready && i <= count; i++)
        PyTuple_SetItem(positional, i, Py_NewRef(i ? args[i - 1] : self));
    for (Py_ssize_t i = 0; ready && names && i < PyTuple_Size(names); i++)
        ready = !PyDict_SetItem(keywords, PyTuple_GetItem(names, i), args[count + i]);
    if (ready) result = PyObject_Call(method, positional, keywords);
    Py_XDECREF(positional);
    Py_XDECREF(keywords);
    return result;
}

/* Whether __init__ has filled the slots that the shortcuts read, and no observer must see the call. */
#define OPEN_Block(self) 1
#define OPEN_Device(self) 1
#define OPEN_Event(self) (!cb_observed && AT(self, Event__plain))
#define OPEN_Lane(self) AT(self, Lane__lock)
#define OPEN_Layouts(self) AT(self, Layouts__known)
#define OPEN_Stream(self) (!cb_observed && AT(self, Stream__resource))

#define DEFINE_METHOD(class, name)                                                                    \
    static PyObject *python_##class##_##name;                                                         \
    static PyObject *either_##class##_##name(PyObject *self, PyObject *const *args, Py_ssize_t count, \
                                             PyObject *names) {                                       \
        PyObject *result = NULL;                                                                      \
        if (!names && OPEN_##class(self)) result = quick_##class##_##name(self, args, count);         \
        if (result || PyErr_Occurred()) return result;                                                \
        return call_python(python_##class##_##name, self, args, count, names);                        \
    }
METHODS(DEFINE_METHOD)

static int find_slot(PyTypeObject *class, const char *name, Py_ssize_t *offset) {
    for (PyMemberDef *member = PyType_GetSlot(class, Py_tp_members); member && member->name; member++)
        if (!strcmp(member->name, name)) return *offset = member->offset, 1;
    return 0;
}

static int replace(PyTypeObject *class, PyMethodDef *method, PyObject **python, PyObject *document) {
    if (!*python && !(*python = PyObject_GetAttrString((PyObject *)class, method->ml_name))) return 0;
    PyObject *text = PyObject_CallFunctionObjArgs(document, *python, NULL); /* kept for good */
    if (!text || !(method->ml_doc = PyUnicode_AsUTF8AndSize(text, NULL))) return 0;
    PyObject *descriptor = PyDescr_NewMethod(class, method);
    int done = descriptor && !PyObject_SetAttrString((PyObject *)class, method->ml_name, descriptor);
    Py_XDECREF(descriptor);
    return done;
}

static const char *install(PyObject *classes, PyObject *document) {
#define FIND_CLASS(name) \
    if (!(name = (PyTypeObject *)Py_XNewRef(PyDict_GetItemString(classes, #name)))) return #name;
#define FIND_SLOT(class, name) \
    if (!find_slot(class, #name, &class##_##name)) return #class "." #name;
#define REPLACE(class, name)                                                                               \
    static PyMethodDef method_##class##_##name = {#name, (PyCFunction)either_##class##_##name,             \
                                                  METH_FASTCALL | METH_KEYWORDS};                          \
    if (!replace(class, &method_##class##_##name, &python_##class##_##name, document)) return #class "." #name;
    if (Stream) return NULL; /* a second import's classes go without, since the first's may be alive */
    dtype_name = PyUnicode_InternFromString("dtype"), value_name = PyUnicode_InternFromString("value");
    acquire_name = PyUnicode_InternFromString("acquire"), release_name = PyUnicode_InternFromString("release");
    inherit_name = PyUnicode_InternFromString("inherit");
    CLASSES(FIND_CLASS)
    SLOTS(FIND_SLOT)
    METHODS(REPLACE)
    return NULL;
}

const char *cb_install_shortcuts(uintptr_t classes, uintptr_t document) {
    PyGILState_STATE gil = PyGILState_Ensure();
    const char *missing = install((PyObject *)classes, (PyObject *)document);
    PyErr_Clear();
    PyGILState_Release(gil);
    return missing;
}
