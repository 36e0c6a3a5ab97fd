"""Resolves `train.precision` to a dtype for a device."""

import torch

from raytrainer.config import Kernels, Precision

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def resolve_precision(precision: Precision, device: torch.device, kernels: Kernels = "auto") -> str:
    """Return a key of `DTYPES`: `precision`, or for `auto` the fastest one on `device`."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # Without these instructions, bf16 is many times slower. Triton's interpreter has no bf16.
    return "bf16" if torch.cpu._is_avx512_bf16_supported() and kernels != "fused" else "fp32"
