"""Recording a function's launches as a CUDA graph."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

Replay = Callable[[], None]


class GraphRecorder:
    """Captures graphs that share one memory pool, and so must never run concurrently.

    On a CPU nothing is captured, and a replay calls the function again.
    """

    def __init__(self) -> None:
        self._stream: torch.cuda.Stream | None = None
        self._pool: Any = None

    def reset(self, device: torch.device) -> None:
        """Release the memory of graphs that the caller has discarded, and start a new pool."""
        if device.type == "cuda":
            self._stream = self._stream or torch.cuda.Stream(device)
            self._pool = torch.cuda.graph_pool_handle()
            torch.cuda.empty_cache()

    @contextlib.contextmanager
    def use_capture_stream(self) -> Iterator[None]:
        """Warm-up and capture run in this context; the default stream cannot be captured."""
        if self._stream is None:
            yield
            return
        current = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            yield
        current.wait_stream(self._stream)

    def capture(self, function: Callable[[], None]) -> Replay:
        """Record `function` without executing it. It must communicate through static tensors."""
        if self._stream is None:
            return function
        graph = torch.cuda.CUDAGraph()
        # Loader, checkpoint and NCCL threads make CUDA calls during a capture.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            function()
        finally:
            graph.capture_end()
        return graph.replay
