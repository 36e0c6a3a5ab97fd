"""Tensors laid out in memory as a safetensors file, so that saving needs one copy and no disk."""

import ctypes
import json
import weakref
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

# bytearray(size) fills itself with zeros under the GIL, which would block training for seconds.
_allocate_uninitialized = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyByteArray_FromStringAndSize", ctypes.pythonapi)
)


class SafetensorsBuffer:
    """Holds fp32 tensors. `data` is the file, and `values` a view of its tensors.

    The buffer is kept from one `copy_from` to the next.
    """

    def __init__(self) -> None:
        self.data = bytearray()
        self.values = np.zeros(0, np.float32)
        self._stream: torch.cuda.Stream | None = None
        self._unpin_memory: Callable[[], object] | None = None

    def copy_from(
        self, tensors: Mapping[str, Tensor], ready_event: torch.cuda.Event | None = None
    ) -> "SafetensorsBuffer":
        """Serialize `tensors` into `data`, and return this buffer.

        GPU tensors are copied on a side stream into pinned memory, after `ready_event`.
        """
        entries, data_size = {}, 0
        for name, tensor in tensors.items():
            assert tensor.dtype == torch.float32, name
            offsets = [data_size, data_size + tensor.nbytes]
            data_size += tensor.nbytes
            entries[name] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": offsets}
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)
        header = len(header).to_bytes(8, "little") + header
        if len(self.data) != len(header) + data_size:
            if self._unpin_memory:
                self._unpin_memory()
            # Free before allocating.
            self.values, self.data, self._unpin_memory = self.values[:0].copy(), bytearray(), None
            self.data = _allocate_uninitialized(None, len(header) + data_size)
        self.data[: len(header)] = header
        self.values = np.frombuffer(self.data, np.float32)[len(header) // 4 :]
        sources = [tensor.detach().reshape(-1) for tensor in tensors.values()]
        if ready_event and sources:
            self._copy_from_gpu(sources, ready_event)
        elif sources:
            # With numpy: torch would start a second OpenMP thread pool beside the training one.
            np.concatenate([source.numpy() for source in sources], out=self.values)
        return self

    def _copy_from_gpu(self, sources: list[Tensor], ready_event: torch.cuda.Event) -> None:
        # Created once: torch cycles through 32 streams, and one of them captures graphs.
        stream = self._stream = self._stream or torch.cuda.Stream(sources[0].device)
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            if not self._unpin_memory:
                # In place: torch's pinned allocator would round gigabytes up to a power of two.
                cudart, address = torch.cuda.cudart(), self.values.ctypes.data
                # If the system refuses to pin that much, the copy is only slower.
                if int(cudart.cudaHostRegister(address, self.values.nbytes, 0)) == 0:
                    self._unpin_memory = weakref.finalize(self, cudart.cudaHostUnregister, address)
            stream.wait_event(ready_event)
            destinations = torch.from_numpy(self.values).split([len(s) for s in sources])
            for destination, source in zip(destinations, sources, strict=True):
                destination.copy_(source, non_blocking=True)
            stream.synchronize()
