/* How the shortcuts read core's objects: straight from their slots, which installing them looks up. */

#include <Python.h>

#include "packed.h"

#define CLASSES(X)                                                                                 \
    X(Block) X(Buffer) X(Device) X(Event) X(Kernel) X(Lane) X(Layouts) X(Ring) X(Stream) X(Trail)  \
    X(Watch) X(ndarray)
#define SLOTS(X)                                                                                   \
    X(Block, owner) X(Block, reader) X(Block, writer) X(Block, fault) X(Block, _declared)          \
    X(Buffer, device) X(Buffer, _block) X(Buffer, _ptr) X(Buffer, shape) X(Buffer, dtype)          \
    X(Buffer, pinned) X(Buffer, size) X(Buffer, nbytes)                                            \
    X(Event, _plain) X(Event, _resource) X(Event, _key) X(Event, _calls)                           \
    X(Event, _watches) X(Event, _capture) X(Event, _awaited)                                       \
    X(Kernel, _functions) X(Kernel, _formats) X(Kernel, _dtypes) X(Kernel, _program)               \
    X(Lane, plain) X(Lane, capture) X(Lane, key) X(Lane, calls) X(Lane, held) X(Lane, until_sweep) \
    X(Lane, ring) X(Lane, watches) X(Lane, _lock) X(Layouts, _known) X(Ring, _shared)              \
    X(Ring, _used) X(Stream, device) X(Stream, _lane) X(Stream, _resource)                         \
    X(Trail, issued) X(Trail, _pending) X(Trail, succeeded)

#pragma GCC visibility push(hidden)
#define DECLARE_CLASS(name) extern PyTypeObject *name;
#define DECLARE_SLOT(class, name) extern Py_ssize_t class##_##name;
CLASSES(DECLARE_CLASS)
SLOTS(DECLARE_SLOT)

/* The code of a packed call, or -1 with an exception. Takes over the reference to `packed`. */
long call_packed(PyObject *calls, int which, PyObject *packed, PyObject *program, PyObject *arguments);
#pragma GCC visibility pop

#define AT(object, slot) (*(PyObject **)((char *)(object) + (slot)))
#define LANE(stream, name) AT(AT(stream, Stream__lane), Lane_##name)

enum { RECORD, WAIT, QUERY_STREAM, QUERY_EVENT, CAPTURING, COPY, LAUNCH }; /* PackedCalls */

static inline size_t number_at(PyObject *object, Py_ssize_t slot) { return PyLong_AsSize_t(AT(object, slot)); }

static inline cb_key key_in(PyObject *bytes) { return *(cb_key *)PyBytes_AsString(bytes); }

/* `access` is Block_reader or Block_writer. */
static inline int is_operand(PyObject *buffer, Py_ssize_t access, PyObject *stream) {
    return Py_IS_TYPE(buffer, Buffer) && AT(buffer, Buffer__block) &&
           AT(AT(buffer, Buffer__block), access) == AT(stream, Stream_device);
}
