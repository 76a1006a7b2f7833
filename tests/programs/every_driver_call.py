"""Makes each call that the CUDA back end makes through cuda.bindings, and prints their names."""

from contextlib import suppress

from cudabind._backends.cuda import backend as cuda
from cudabind._backends.cuda import compiler, driver, facts, functions
from cudabind._backends.protocol import Program

call, HANDLE = driver.call, 4096


def noted(function, *args):
    print(function)
    return call(function, *args)


driver.call = noted
functions.compile_cubin = lambda *args: compiler.Cubin(b"symbol", b"image")

driver.device_count()
gpu, peer = cuda.CudaBackend(0), cuda.CudaBackend(1)
for gpu.pooled in (False, True):
    gpu.allocate(8, None), gpu.allocate(8, HANDLE), gpu.free(HANDLE), gpu.cached_bytes(), gpu.trim()
gpu.allocate_pinned(8), gpu.free_pinned(HANDLE)
gpu.register(HANDLE, 8, True), gpu.unregister(HANDLE), gpu.locate(HANDLE, 8)
gpu.create_stream(-1), gpu.owns_stream(HANDLE), gpu.destroy_stream(HANDLE)
gpu.create_event(False), gpu.create_event(True), gpu.destroy_event(HANDLE)
gpu.seconds_between(HANDLE, HANDLE), gpu.record_in_replays(HANDLE, HANDLE)
gpu.copy_between(HANDLE, HANDLE, gpu, HANDLE, peer, 8), gpu.open_to(peer), gpu.peers_reaching(HANDLE)
sharing = gpu.sharing
sharing.export(sharing.allocate(8)), sharing.unmap(sharing.open(3, 8)), sharing.counter_at(HANDLE)
sharing.write_counter(HANDLE, HANDLE, 2**62, print), sharing.wait_for_counter(HANDLE, HANDLE, 2**62)
with suppress(ValueError):
    sharing.export_foreign(HANDLE)
sharing._ask = lambda *_: [1, HANDLE, 8]
sharing.close_foreign(sharing.open_foreign(sharing.export_foreign(HANDLE).handle))
gpu.free_memory(), gpu.copy_pitched(HANDLE, HANDLE, 8, HANDLE, 8, 4, 2)
facts.GpuFacts(0).uuid(), facts.GpuFacts(0).pci_address()
gpu.allow("name", gpu.load(Program("", "name", (), (), None)), 1, 1)
gpu.load(Program(driver.bindings().CUkernel(HANDLE), "name", (), (), None))
functions._listing(HANDLE)
gpu.begin_capture(HANDLE), gpu.end_capture(HANDLE), gpu.destroy_graph(HANDLE)
