"""The floor for worker threads: C threads that each upload a batch and replay a graph, with no GIL."""

import ctypes
import subprocess

KERNELS = 12

_SOURCE = r"""
#include <chrono>
#include <thread>
#include <vector>

__global__ void bump(float* values) { values[threadIdx.x] += 1; }

class Rank {
    static const size_t BATCH_BYTES = 4096;
    cudaStream_t compute, upload;
    cudaEvent_t arrived, finished;
    cudaGraphExec_t step;
    float *batch, *pinned;

public:
    Rank() {
        for (auto stream : {&compute, &upload}) cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking);
        for (auto event : {&arrived, &finished}) cudaEventCreateWithFlags(event, cudaEventDisableTiming);
        cudaMalloc(&batch, BATCH_BYTES);
        cudaMallocHost(&pinned, BATCH_BYTES);
        cudaGraph_t graph;
        cudaStreamBeginCapture(compute, cudaStreamCaptureModeThreadLocal);
        for (int i = 0; i < KERNELS; i++) bump<<<1, 32, 0, compute>>>(batch);
        cudaStreamEndCapture(compute, &graph);
        cudaGraphInstantiate(&step, graph, 0);
        cudaGraphDestroy(graph);
    }

    ~Rank() {
        cudaGraphExecDestroy(step);
        for (auto stream : {compute, upload}) cudaStreamDestroy(stream);
        for (auto event : {arrived, finished}) cudaEventDestroy(event);
        cudaFree(batch);
        cudaFreeHost(pinned);
    }

    cudaError_t run(int steps) {
        while (steps--) {
            cudaMemcpyAsync(batch, pinned, BATCH_BYTES, cudaMemcpyHostToDevice, upload);
            cudaEventRecord(arrived, upload);
            cudaStreamWaitEvent(compute, arrived);
            cudaGraphLaunch(step, compute);
            cudaEventRecord(finished, compute);
        }
        cudaStreamSynchronize(compute);
        return cudaGetLastError();
    }
};

// Negative after any error.
extern "C" double microseconds_a_step(int gpu, int count, int steps) {
    cudaSetDevice(gpu);
    std::vector<Rank> ranks(count);
    std::vector<cudaError_t> results(count);
    for (Rank& rank : ranks) if (rank.run(10)) return -1;
    std::vector<std::thread> threads;
    auto began = std::chrono::steady_clock::now();
    for (int i = 0; i < count; i++) threads.emplace_back([&, i] {
        cudaSetDevice(gpu);
        results[i] = ranks[i].run(steps);
    });
    for (std::thread& thread : threads) thread.join();
    std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - began;
    for (cudaError_t result : results) if (result) return -1;
    return taken.count() / steps;
}
"""


def build(folder):
    """Gives a function of a GPU's number, the threads and the steps, which returns microseconds a step."""
    (source := folder / "threads.cu").write_text(_SOURCE)
    library = folder / "threads.so"
    options = "-O2", "-arch=native", "-shared", "-Xcompiler=-fPIC", f"-DKERNELS={KERNELS}"
    subprocess.run(["nvcc", *options, source, "-o", library], check=True)
    run = ctypes.CDLL(str(library)).microseconds_a_step
    run.restype = ctypes.c_double
    return run
