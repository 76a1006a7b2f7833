"""A call that is refused takes no number and leaves the communicator as it was."""

import numpy as np
import pytest

import cudabind as cb
from support.collectives import check


def test_bad_calls_are_refused_by_name(crew):
    def work(me):
        comm, stream, device = me.join(), me.stream(), me.device
        four, eight = stream.upload(np.ones(4, "float32")), device.empty(8, "float32")
        closed, fixed = device.empty(4, "float32"), device.pinned(4, "float32").numpy()
        repeated = device.wrap_pointer(four.ptr, 4, "float32", four, strides=0)
        closed.close()
        fixed.flags.writeable = False
        refusals = [
            (ValueError, "op must be one of", "all_reduce", (four, "mean"), {}),
            (TypeError, "cannot reduce dtype int16", "all_reduce", (four.view(8, "int16"),), {}),
            (ValueError, "size mismatch", "all_reduce", (four, "sum", eight), {}),
            (TypeError, "dtype mismatch", "all_reduce", (four, "sum", device.empty(4, "int32")), {}),
            (ValueError, "overlaps its buffer in part", "all_reduce", (four[:3], "sum", four[1:]), {}),
            (TypeError, "no memory to share", "all_reduce", ([1.0],), {}),
            (ValueError, "share memory", "all_reduce", (repeated,), {}),
            (cb.Closed, "is closed", "all_reduce", (closed,), {}),
            (ValueError, "read-only", "all_reduce", (fixed,), {}),
            (ValueError, "read-only", "receive", (fixed, 1), {}),
            (ValueError, 'only op "sum" takes a scale', "all_reduce", (four, "max"), {"scale": 2}),
            (ValueError, "one element of dtype float32", "all_reduce", (four,), {"scale": eight}),
            (ValueError, "write over its scale", "all_reduce", (four,), {"scale": four[0]}),
            (ValueError, "does not fit dtype int32", "all_reduce", (four.view(4, "int32"),), {"scale": 0.5}),
            (ValueError, "root 2 is outside", "broadcast", (four, 2), {}),
            (ValueError, "root -1 is outside", "reduce", (four, "sum", -1), {}),
            (ValueError, "peer 2 is outside", "send", (four, 2), {}),
            (ValueError, "send to itself only in a group", "send", (four, 0), {}),
            (ValueError, "needs 8 in all", "all_gather", (four,), {"out": eight[:6]}),
            (TypeError, "dtype mismatch", "all_gather", (four,), {"out": eight.view(8, "int32")}),
            (ValueError, "rank 0's own part", "all_gather", (eight[4:],), {"out": eight}),
            (ValueError, "rank 0's own part", "reduce_scatter", (eight,), {"out": eight[1:5]}),
            (ValueError, "3 elements cannot be shared among 2", "all_to_all", (four[:3],), {}),
            (TypeError, "needs an array to write to on rank 0", "gather", (four,), {}),
            (TypeError, "needs a buffer on rank 0", "scatter", (None,), {"out": four}),
        ]
        for error, cause, name, arguments, options in refusals if me.rank == 0 else ():
            with pytest.raises(error, match=cause):
                getattr(comm, name)(*arguments, **options, stream=stream)
        with pytest.raises(TypeError, match="cudabind Stream"):
            comm.all_reduce(four, stream=0)
        check(comm, stream, "all_reduce")

    crew(2, work)


def test_bad_groups_are_refused_by_name(crew):
    def work(me):
        comm, stream = me.join(), me.stream()
        buffer = stream.upload(np.ones(4))

        def overlapping():
            comm.send(buffer[:3], 1, stream=stream)
            comm.receive(buffer[2:], 1, stream=stream)

        def unlike():
            comm.send(buffer[:1], 0, stream=stream)
            comm.receive(buffer[2:], 0, stream=stream)

        def outliving_its_stream():
            with me.device.stream() as brief:
                comm.all_reduce(buffer, stream=brief)

        def outliving_its_workspace():
            with cb.Workspace(me.device, 1024) as workspace:
                comm.all_reduce(workspace.empty(1, "int32"), stream=stream)

        def leaving_a_capture():
            comm.all_reduce(buffer[:1], stream=me.stream())
            comm.all_reduce(buffer[1:], stream=stream)

        for cause, block in [
            (r"calls 0 and 1 of the group \(send and receive\) overlap", overlapping),
            ("receives the like", unlike),
            ("is closed", outliving_its_stream),
            ("orkspace", outliving_its_workspace),
            ("barrier without a stream waits", comm.barrier),
            ("split waits", comm.duplicate),
            ("shrink waits", comm.shrink),
        ][: 99 * (me.rank == 0)]:
            with pytest.raises(ValueError, match=cause), comm.group():
                block()
        cause = "same capture" if comm.capturable else f"{comm.transport} transport cannot be captured"
        with pytest.raises(cb.CaptureError, match=cause), stream.capture(), comm.group():
            leaving_a_capture()
        check(comm, stream, "all_reduce")

    crew(2, work)
