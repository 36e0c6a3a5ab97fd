"""Compiles each kernel that a training step launches at WavLM-large's width. It needs no GPU."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from tests.models.support import build_model, make_clips, make_ops, run_model

SHARED_MEMORY_LIMIT = 99 * 1024  # of sm_86 and sm_89, the smallest that runs sm_80 code
compiled_variants = set()


def compile_instead_of_running(kernel, *arguments, grid, warmup, **keywords):
    options = {name: keywords.pop(name) for name in ("num_warps", "num_stages") if name in keywords}
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
    signature, constants, attributes = {}, {}, {}
    for parameter in kernel.params:
        value = values[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        else:
            signature[parameter.name] = mangle_type(value)
        if isinstance(value, torch.Tensor):
            attributes[parameter.num,] = [["tt.divisibility", 16]]
    if (variant := repr((kernel.__name__, signature, constants))) in compiled_variants:
        return
    compiled_variants.add(variant)
    for capability in (80, 90):
        source = ASTSource(kernel, signature, constants, attributes)
        binary = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        assert binary.asm["cubin"] and binary.metadata.shared <= SHARED_MEMORY_LIMIT
        print(kernel.__name__, f"sm_{capability}", binary.metadata.shared)


if __name__ == "__main__":
    JITFunction.run = compile_instead_of_running
    sizes = {"hidden_size": 1024, "num_attention_heads": 16, "num_hidden_layers": 1}
    dropouts = dict.fromkeys(("hidden_dropout", "attention_dropout", "activation_dropout"), 0.1)
    model = build_model(style="large", **sizes, **dropouts).train()
    model.set_ops(make_ops("fused", torch.bfloat16))
    run_model(model, make_clips(400)).sum().backward()
