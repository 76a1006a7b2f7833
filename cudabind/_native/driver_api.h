/* The part of the CUDA driver API that driver.c calls. The toolchain tests hold it against cuda.h. */

#include <stddef.h>

#ifndef CUDA_VERSION
typedef int CUresult;
typedef int CUstreamCaptureMode;
typedef int CUstreamCaptureStatus;
typedef int CUpointer_attribute;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;
typedef struct CUfunc_st *CUfunction;
typedef struct CUgraphExec_st *CUgraphExec;
#define CB_TYPE(name) name
#else /* in the tests, which compare the two */
#define CB_TYPE(name) cb_##name
#endif

typedef struct {
    int id;
    union {
        _Alignas(8) char pad[64];
        int cooperative;
        struct {
            unsigned x, y, z;
        } clusterDim;
    } value;
} CB_TYPE(CUlaunchAttribute);

typedef struct {
    unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
    CUstream hStream;
    CUlaunchAttribute *attrs;
    unsigned numAttrs;
} CB_TYPE(CUlaunchConfig);

typedef struct {
    int srcAccessOrder, srcLocHint[2], dstLocHint[2];
    unsigned flags;
} CB_TYPE(CUmemcpyAttributes);

#define CB_CONSTANTS(X)                        \
    X(CUDA_ERROR_NOT_INITIALIZED, 3)           \
    X(CUDA_ERROR_NOT_READY, 600)               \
    X(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, 906) \
    X(CU_STREAM_PER_THREAD, 2)                 \
    X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)       \
    X(CU_MEMORYTYPE_DEVICE, 2)                 \
    X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)     \
    X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)  \
    X(CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, 1)    \
    X(CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 2)      \
    X(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, 4) \
    X(CU_LAUNCH_PARAM_BUFFER_POINTER, 1)       \
    X(CU_LAUNCH_PARAM_BUFFER_SIZE, 2)

/* Each function is resolved at the version of the signature given here, never at the driver's
   own version, which may have changed the signature. */
#define CB_FUNCTIONS(X)                                                                          \
    X(cuCtxGetCurrent, 4000, (CUcontext *))                                                      \
    X(cuCtxPushCurrent, 4000, (CUcontext))                                                       \
    X(cuCtxPopCurrent, 4000, (CUcontext *))                                                      \
    X(cuThreadExchangeStreamCaptureMode, 10010, (CUstreamCaptureMode *))                         \
    X(cuEventRecord, 2000, (CUevent, CUstream))                                                  \
    X(cuEventQuery, 2000, (CUevent))                                                             \
    X(cuStreamQuery, 2000, (CUstream))                                                           \
    X(cuStreamIsCapturing, 10000, (CUstream, CUstreamCaptureStatus *))                           \
    X(cuStreamWaitEvent, 3020, (CUstream, CUevent, unsigned))                                    \
    X(cuPointerGetAttributes, 7000, (unsigned, CUpointer_attribute *, void **, CUdeviceptr))     \
    X(cuMemcpyAsync, 4000, (CUdeviceptr, CUdeviceptr, size_t, CUstream))                         \
    X(cuMemcpyBatchAsync, 13000, (CUdeviceptr *, CUdeviceptr *, size_t *, size_t,                \
                                  CUmemcpyAttributes *, size_t *, size_t, CUstream))             \
    X(cuMemsetD8Async, 3020, (CUdeviceptr, unsigned char, size_t, CUstream))                     \
    X(cuMemsetD16Async, 3020, (CUdeviceptr, unsigned short, size_t, CUstream))                   \
    X(cuMemsetD32Async, 3020, (CUdeviceptr, unsigned, size_t, CUstream))                         \
    X(cuMemsetD2D32Async, 3020, (CUdeviceptr, size_t, unsigned, size_t, size_t, CUstream))       \
    X(cuLaunchKernel, 4000, (CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned,       \
                             unsigned, unsigned, CUstream, void **, void **))                    \
    X(cuLaunchKernelEx, 11060, (const CUlaunchConfig *, CUfunction, void **, void **))           \
    X(cuGraphLaunch, 10000, (CUgraphExec, CUstream))
