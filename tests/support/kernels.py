"""Small kernels for the tests."""

import cudabind as cb


def _axpy(y, x, a, count):
    y.reshape(-1)[:count] += a * x.reshape(-1)[:count]


AXPY = cb.Kernel(
    """
    __global__ void axpy(float* y, const float* x, float a, int count) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < count) y[i] += a * x[i];
    }
    """,
    twin=_axpy,
)


def axpy(stream, y, x, a=1.0):
    stream.launch(AXPY, -(-y.size // 128), 128, y, x, a, y.size)


def _store(out, flag, tiny, wide, small, real, big, single, size):
    out[:] = flag, tiny, wide, small, real, big, single, size


# Neighbours differ in width, so that every kind of padding is needed.
SCALARS = cb.Kernel(
    """
    __global__ void store(double* out, bool flag, signed char tiny, long long wide, unsigned short small,
                          double real, unsigned big, float single, size_t size) {
        double values[] = {(double)flag, (double)tiny, (double)wide, (double)small, real, (double)big,
                           single, (double)size};
        for (int i = 0; i < 8; i++) out[i] = values[i];
    }
    """,
    twin=_store,
)
