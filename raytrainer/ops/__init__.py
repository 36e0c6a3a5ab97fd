"""Tensor operations behind one interface, with an implementation for each kind of hardware."""

import torch

from raytrainer.ops.cpu import CpuOps
from raytrainer.ops.interface import Dropout, Gate, LayerInputs, Norm, Ops
from raytrainer.ops.reference import ReferenceOps

__all__ = ["Dropout", "Gate", "LayerInputs", "Norm", "Ops", "create_ops"]


def create_ops(device: torch.device, dtype: torch.dtype, fused: bool = False) -> Ops:
    """Return the operations for `device`, with matrix products in `dtype`.

    `fused` selects the Triton kernels, which run in Triton's interpreter on a CPU.
    """
    if fused:
        from raytrainer.ops.cuda import FusedOps  # Triton is not installed on every platform

        return FusedOps(device, dtype)
    return CpuOps(device, dtype) if device.type == "cpu" else ReferenceOps(device, dtype)
