"""One face for each framework: how it makes, imports and reads arrays, and how it works on a stream."""

from contextlib import contextmanager, nullcontext

import cuda.core
import cupy
import jax
import ml_dtypes
import numba.cuda
import numpy as np
import torch
from cuda.bindings import driver
from cuda.core.utils import StridedMemoryView

COMMON = ["bool", "uint8", "int32", "float16", "float32", "complex64"]


def read(address, like):
    """Through the driver alone, once the whole device is idle."""
    torch.cuda.synchronize()
    array = np.empty_like(like)
    assert not (array.nbytes and driver.cuMemcpyDtoH(array.ctypes.data, address, array.nbytes)[0])
    return array


def same_dtype(theirs, ours):
    return str(theirs).rpartition(".")[2] == np.dtype(ours).name


class Torch:
    dtypes = (*COMMON, ml_dtypes.bfloat16)
    new_stream = staticmethod(torch.cuda.Stream)
    on = staticmethod(torch.cuda.stream)
    take = staticmethod(torch.from_dlpack)
    address = staticmethod(torch.Tensor.data_ptr)

    def make(self, array):
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name)).cuda()

    def adopt(self, stream):
        return torch.cuda.ExternalStream(stream.handle)

    def assign(self, dst, src):
        dst.copy_(src)


class CuPy:
    dtypes = (*COMMON, ml_dtypes.bfloat16)
    make, take = staticmethod(cupy.asarray), staticmethod(cupy.from_dlpack)
    adopt = staticmethod(cupy.cuda.Stream.from_external)
    assign = staticmethod(cupy.copyto)

    def new_stream(self):
        return cupy.cuda.Stream(non_blocking=True)

    def on(self, stream):
        return stream

    def address(self, array):
        return array.data.ptr


class Jax:
    dtypes = (*COMMON, ml_dtypes.bfloat16)
    make, take = staticmethod(jax.numpy.asarray), staticmethod(jax.numpy.from_dlpack)

    def address(self, array):
        return array.unsafe_buffer_pointer()


class Numba:
    """Speaks `__cuda_array_interface__` alone, which has no bfloat16."""

    dtypes = COMMON
    stream = 0
    new_stream = staticmethod(numba.cuda.stream)

    @contextmanager
    def on(self, stream):
        self.stream = stream
        yield
        del self.stream

    def make(self, array):
        made = numba.cuda.to_device(array, self.stream)
        if not self.stream:  # the copy may still be on its way, and such an array names no stream to wait for
            numba.cuda.default_stream().synchronize()
        return made

    def take(self, buffer):
        return numba.cuda.as_cuda_array(buffer)

    def adopt(self, stream):
        return numba.cuda.external_stream(stream.handle)

    def address(self, array):
        return array.__cuda_array_interface__["data"][0]

    def assign(self, dst, src):
        dst.copy_to_device(src, self.stream)


class Core:
    dtypes = (*COMMON, ml_dtypes.bfloat16)

    def __init__(self):
        self.device = cuda.core.Device(0)
        self.device.set_current()
        self.stream = self.device.create_stream()

    def new_stream(self):
        self.stream = self.device.create_stream()
        return self.stream

    def on(self, stream):
        self.stream = stream
        return nullcontext()

    def adopt(self, stream):
        return self.device.create_stream(stream)

    def make(self, array):
        memory = self.device.allocate(array.nbytes or 1, stream=self.stream)
        self.stream.sync()
        driver.cuMemcpyHtoD(memory.handle, array.ctypes.data, array.nbytes)
        torch.cuda.synchronize()
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return StridedMemoryView.from_buffer(memory, array.shape, strides, dtype=array.dtype)

    def take(self, buffer):
        return StridedMemoryView.from_dlpack(buffer, int(self.stream.handle))

    def address(self, view):
        return view.ptr

    def assign(self, dst, src):
        driver.cuMemcpyAsync(dst.ptr, src.ptr, src.size * src.dtype.itemsize, self.stream.handle)
