from cuda import pathfinder

from support.empty_libraries import build
from support.running import run_python

# NVTX hands its calls to a library that the environment names, which is how Nsight gets them.
LISTENER = r"""
#include <stdio.h>
#include <string.h>
#define NVTX_NO_IMPL
#include "HEADERS/nvtx3/nvToolsExt.h"

static nvtxDomainHandle_t create(const char *name) { return (nvtxDomainHandle_t)strdup(name); }
static nvtxStringHandle_t keep(nvtxDomainHandle_t domain, const char *text) { return (void *)strdup(text); }
static int pop(nvtxDomainHandle_t domain) { return puts("end"); }
static int push(nvtxDomainHandle_t domain, const nvtxEventAttributes_t *range) {
    long long payload = range->payloadType ? range->payload.llValue : -1;
    return printf("%s: %s %lld\n", (char *)domain, (char *)range->message.registered, payload);
}

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get) {
    NvtxFunctionTable table;
    unsigned size;
    ((const NvtxExportTableCallbacks *)get(NVTX_ETID_CALLBACKS))
        ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size);
    *table[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)create;
    *table[NVTX_CBID_CORE2_DomainRegisterStringA] = (NvtxFunctionPointer)keep;
    *table[NVTX_CBID_CORE2_DomainRangePushEx] = (NvtxFunctionPointer)push;
    *table[NVTX_CBID_CORE2_DomainRangePop] = (NvtxFunctionPointer)pop;
    return 1;
}
"""

PROGRAM = """
    import sys, cudabind as cb
    device = cb.Device("host")
    stream, x = device.stream(), device.empty(4, "int32")
    stream.fill(x, 1)
    with cb.trace(*sys.argv[1:]), cb.span("step"):
        stream.fill(x, 2)
        stream.synchronize()
    stream.fill(x, 3)
    """


def test_a_profiler_gets_the_traced_calls_as_ranges(tmp_path):
    headers = pathfinder.find_nvidia_header_directory("cudart")
    listener = build(LISTENER.replace("HEADERS", headers), tmp_path / "listener.so")
    expected = ["cudabind: step -1", "cudabind: fill 16", "end", "cudabind: host wait -1", "end", "end"]
    for path in ([], [tmp_path / "run.json"]):
        assert run_python(PROGRAM, *path, NVTX_INJECTION64_PATH=str(listener)).splitlines() == expected
