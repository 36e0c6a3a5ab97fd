"""Copies between the host and a GPU that do not block the host."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT_BYTES = 256


class StagedTensors[T]:
    """The host tensors in nested tuples and lists, staged for one copy to `device`.

    Construct it in a loader thread, and call `upload` in the thread that computes.
    """

    def __init__(self, tree: T, device: torch.device) -> None:
        self._device, self._buffer = device, None
        self._tree: Any = tree
        if device.type != "cuda":
            return
        tensors: list[Tensor] = []
        _map_tensors(tensors.append, tree)
        self._sizes = [tensor.nbytes + -tensor.nbytes % _ALIGNMENT_BYTES for tensor in tensors]
        with torch.cuda.device(device):  # a new thread starts on GPU 0
            self._buffer = torch.empty(sum(self._sizes), dtype=torch.uint8, pin_memory=True)
        destination, offset = self._buffer.numpy(), 0
        for tensor, size in zip(tensors, self._sizes, strict=True):
            source = tensor.reshape(-1).view(torch.uint8).numpy()  # see `concatenate_on_host`
            destination[offset : offset + len(source)] = source
            offset += size

    def upload(self) -> T:
        """Return the same structure with its tensors on the device."""
        if self._buffer is None:
            return self._tree
        parts = iter(self._buffer.to(self._device, non_blocking=True).split(self._sizes))
        return _map_tensors(
            lambda host: next(parts).view(host.dtype)[: host.numel()].view(host.shape), self._tree
        )


class AsyncHostCopy:
    """A tensor being copied to the host. Reading it waits only for work queued before the copy."""

    def __init__(self, tensor: Tensor) -> None:
        self._host_tensor = tensor.to("cpu", non_blocking=True)
        stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
        self._copied = stream.record_event() if stream else None

    def read(self) -> Tensor:
        if self._copied:
            self._copied.synchronize()
        return self._host_tensor


def concatenate_on_host(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.cat` for loader threads, in each of which torch would start an OpenMP thread pool."""
    arrays = [tensor.view(torch.uint8).numpy() for tensor in tensors]
    return torch.from_numpy(np.concatenate(arrays)).view(tensors[0].dtype)


def _map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    if not isinstance(tree, tuple | list):
        return tree
    return getattr(tree, "_make", type(tree))([_map_tensors(function, item) for item in tree])
