# Lets a kernel tell the waits behind it of bad rows, at no cost while there are none.
#
# Reports travel as pending collectives do, to the events and streams that are ordered after them. They are
# in tuples, which are replaced rather than changed.

cdef Py_ssize_t REPORT_BYTES = 64


@cython.final
cdef class RowReport:
    """Host memory that one stream's kernels write: which kind of bad row they met, and its details."""

    cdef readonly uintptr_t address
    cdef list spares  # to which the address goes back
    cdef object writer  # a weak reference

    def __dealloc__(self):
        if self.spares is not None:
            self.spares.append(self.address)

    cdef inline bint is_set(self) noexcept:
        return (<int64_t*>self.address)[0] != 0


@cython.final
cdef class ReportWriter:
    """Whatever may still write the report keeps this: the stream, its pending work, graphs and sequences."""

    cdef readonly RowReport report
    cdef object __weakref__


def report_writer(StreamState state not None):
    """The stream's. From now on, the waits behind that stream look at its report."""
    cdef DeviceState home = state.owner
    cdef ReportWriter writer = state.writer
    cdef RowReport report
    if writer is None:
        report, writer = RowReport.__new__(RowReport), ReportWriter.__new__(ReportWriter)
        while not home.spare_reports:
            page = home.backend.allocate_status_page()
            home.spare_reports += range(page, page + protocol.STATUS_PAGE, REPORT_BYTES)
        report.address, report.spares = home.spare_reports.pop(), home.spare_reports
        memset(<void*>report.address, 0, REPORT_BYTES)
        report.writer, writer.report, state.writer = weakref.ref(writer), report, writer
        add_reports(state, (report,))
    return writer


cdef inline int add_reports(StreamState state, tuple reports) except -1:
    cdef RowReport each
    for report in reports:
        if report not in state.reports and is_live(<RowReport>report):
            with state.lock:
                state.reports = tuple([each for each in state.reports if is_live(each)] + [report])
    return 0


cdef bint is_live(RowReport report) except -1:
    return report.writer() is not None or report.is_set()


cpdef int raise_reported(tuple reports) except -1:
    """For a wait of the program's own that has succeeded. Each report is raised once."""
    cdef int64_t* words
    cdef int64_t kind
    for report in reports:
        if (<RowReport>report).is_set():
            words = <int64_t*>(<RowReport>report).address
            kind, words[0] = words[0], 0
            raise policy.bad_row(kind, words[2 * kind], words[2 * kind + 1])
    return 0


def then_reporting(poll, tuple reports, seconds):
    return poll(seconds) and not raise_reported(reports)
