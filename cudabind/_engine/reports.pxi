# Lets a kernel tell the waits behind it of bad rows, at no cost while there are none.
#
# Reports travel as pending collectives do, to the events and streams that are ordered after them. Each has
# a dict, with the number of the latest use of each report that it is behind. It is replaced, never changed.

cdef struct Reported:  # as core/copy/kernels.py writes it
    int64_t kind  # or 0
    int64_t first, last  # the uses that met a bad row. One that is repeated has no number, and writes 0.
    int64_t details[13]  # a row and a length for each kind


@cython.final
cdef class RowReport:
    """Host memory that the kernels of one stream, or of one graph, write."""

    cdef readonly uintptr_t address
    cdef readonly int64_t uses
    cdef str stream
    cdef list spares  # to which the address goes back
    cdef object writer  # a weak reference

    def __dealloc__(self):
        if self.spares is not None:
            self.spares.append(self.address)

    cdef inline bint is_live(self) except -1:
        return (<Reported*>self.address).kind or self.writer() is not None


@cython.final
cdef class ReportWriter:
    """Whatever may still write the report keeps this: the stream, its pending work, graphs and sequences."""

    cdef readonly RowReport report
    cdef object __weakref__


def report_writer(StreamState state not None):
    """For an operation to keep, and the number that its kernel is to report."""
    cdef DeviceState home = state.owner
    cdef ReportWriter writer = state.writer if state.capture is None else None  # a graph runs on any stream
    cdef RowReport report
    if writer is None:
        report, writer = RowReport.__new__(RowReport), ReportWriter.__new__(ReportWriter)
        while not home.spare_reports:
            page = home.backend.allocate_status_page()
            home.spare_reports += range(page, page + protocol.STATUS_PAGE, sizeof(Reported))
        report.address, report.spares = home.spare_reports.pop(), home.spare_reports
        memset(<void*>report.address, 0, sizeof(Reported))
        report.writer, report.stream, writer.report = weakref.ref(writer), state.shown, report
        if state.capture is None:
            state.writer = writer
    return writer, 0 if sequence_of_thread() is not None or state.capturing else writer.report.uses + 1


cdef int note_use(StreamState state, RowReport report) except -1:
    report.uses += 1
    return add_reports(state, {report: report.uses})


cdef inline int add_reports(StreamState state, dict reports) except -1:
    cdef dict known
    if reports:
        while True:  # merging may run the collector, and so any code
            known = state.reports
            merged = merge_reports(known, reports)
            if state.reports is known:
                state.reports = merged
                break
    return 0


cdef dict merge_reports(dict first, dict second):
    cdef dict merged = first
    for report, use in second.items():
        if use > merged.get(report, 0) and (<RowReport>report).is_live():
            if merged is first:
                merged = first.copy() if report in first else live_reports(first)
            merged[report] = use
    return merged


cdef dict live_reports(dict reports):
    return {report: use for report, use in reports.items() if (<RowReport>report).is_live()}


cpdef int raise_reported(dict reports) except -1:
    """For a wait of the program's own that has succeeded. It hears only of the uses that it is behind."""
    cdef Reported* it
    cdef int64_t kind, use
    for report, use in reports.items():
        it = <Reported*>(<RowReport>report).address
        if it.kind and use >= it.first:
            kind, it.last = it.kind, it.last or (<RowReport>report).uses
            if use >= it.last:
                it.kind = 0
            else:  # the wait behind that one is to hear of it too
                it.first = it.last
            error = policy.bad_row(kind, it.details[2 * kind], it.details[2 * kind + 1])
            error.add_note(f"That copy_rows was enqueued earlier, on {(<RowReport>report).stream}.")
            raise error
    return 0


def then_reporting(poll, dict reports, seconds):
    return poll(seconds) and not raise_reported(reports)
