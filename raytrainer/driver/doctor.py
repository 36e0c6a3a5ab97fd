"""Describes this machine, and which kernels a run would select on it."""

import platform
from typing import Any

import torch
import transformers

from raytrainer.config import Config, ModelConfig
from raytrainer.models.builder import make_classifier_config
from raytrainer.models.kernel_selection import KernelChoice, SelfTestSpec, choose_kernels
from raytrainer.models.pretrained import PretrainedModel, read_pretrained
from raytrainer.ops.environment import get_driver_version, get_library_versions
from raytrainer.ops.precision import resolve_precision
from raytrainer.tasks import TASKS


def diagnose_environment(config: Config) -> dict[str, Any]:
    """Return versions, and the kernels that `config` selects on each device, without caching."""
    encoder = config.model.encoder
    if encoder == ModelConfig().encoder:  # which has transformers' default architecture
        pretrained = PretrainedModel(encoder, transformers.WavLMConfig().to_dict(), {}, {})
    else:
        pretrained = read_pretrained(encoder)
    model_config = make_classifier_config(
        pretrained, config, TASKS[config.task].head_suffix, ["0", "1"]
    )
    gpu_count = torch.cuda.device_count() if config.scaling.device != "cpu" else 0
    devices = [torch.device("cuda", index) for index in range(gpu_count)] or [torch.device("cpu")]
    return {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "versions": get_library_versions("ray", "numpy", "pyarrow", "s3fs"),
        "cuda": torch.version.cuda,
        "driver": get_driver_version(),
        "model": pretrained.name,
        "devices": [_diagnose_device(device, config, model_config) for device in devices],
    }


def _diagnose_device(
    device: torch.device, config: Config, model_config: dict[str, Any]
) -> dict[str, Any]:
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        name = f"{properties.name}, {properties.total_memory / 1e9:.0f} GB"
    else:
        name = f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    settings = config.model
    precision = resolve_precision(config.train.precision, device, settings.kernels)
    spec = SelfTestSpec(
        model_config, str(device), precision, settings.freeze, settings.gradient_checkpointing
    )
    self_test = choice = choose_kernels("auto", spec, use_cache=False)
    if settings.kernels != "auto":
        choice = KernelChoice(settings.kernels, f"model.kernels is {settings.kernels}")
    return {
        "device": str(device),
        "name": name,
        "precision": precision,
        "kernels": choice.kernels,
        "reason": "; ".join(dict.fromkeys([choice.reason, self_test.reason])),
        "speedup": self_test.speedup,
    }
