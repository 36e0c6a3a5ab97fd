"""The command line, epoch timing and JSON output that all peers have in common."""

import json
import os
import sys
import time

import torch
import transformers

from benchmarks.peers.dataset import InMemoryDataset
from raytrainer.config import load_config
from raytrainer.ops.precision import resolve_precision
from raytrainer.training.loop import get_peak_memory


class PeerHarness:
    """Loads the workload that the command line's `CONFIG EPOCH_COUNT` names, and times epochs."""

    def __init__(self) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.config = load_config(sys.argv[1], {"train.epochs": sys.argv[2]})
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.precision = resolve_precision("auto", self.device)
        self.dataset = InMemoryDataset(self.config)
        self._epoch_seconds: list[float] = []
        self._epoch_start_time = 0.0

    def start_epoch(self) -> None:
        self._epoch_start_time = time.monotonic()

    def end_epoch(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self._epoch_seconds.append(time.monotonic() - self._epoch_start_time)

    def print_metrics(self) -> None:
        """On rank 0, print each epoch's audio seconds per second and the peak memory in bytes."""
        if os.environ.get("RANK", "0") != "0":
            return
        throughputs = [self.dataset.audio_seconds / seconds for seconds in self._epoch_seconds]
        if self.device.type == "cuda":
            # This excludes the allocator's cache, which raytrainer's peak memory includes.
            peak_memory_bytes = torch.cuda.max_memory_allocated()
        else:
            peak_memory_bytes = get_peak_memory(self.device)
        print(json.dumps({"throughput": throughputs, "memory": peak_memory_bytes}))
