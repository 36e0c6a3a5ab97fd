"""One transformer layer, as a function of its weights."""

from enum import IntEnum
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from raytrainer.ops import Dropout, Gate, LayerInputs, Norm, Ops
from raytrainer.ops.interface import Activation
from raytrainer.ops.weight_cache import WeightCache, WeightSpec


class DropoutSite(IntEnum):
    FEATURE_PROJECTION = 0
    ENCODER_INPUT = 1
    ATTENTION_WEIGHTS = 2
    ATTENTION_OUTPUT = 3
    ACTIVATION = 4
    FEED_FORWARD_OUTPUT = 5


def make_dropout(
    probability: float, seed: Tensor | None, site: DropoutSite, layer_index: int = 0
) -> Dropout | None:
    """Return None if the dropout is inactive, as it is without a `seed`."""
    if seed is None or probability == 0:
        return None
    return Dropout(probability, seed, layer_index * len(DropoutSite) + site)


def get_activation(name: str) -> Activation:
    return F.gelu if name == "gelu" else ACT2FN[name]  # fused kernels recognize `F.gelu`


def create_weight_cache(layer: Any, ops: Ops) -> WeightCache:
    """Name the weights of transformers' `layer` as `TransformerLayer` reads them."""
    attention, feed_forward, dtype = layer.attention, layer.feed_forward, ops.dtype
    modules = {
        "qkv": ([attention.q_proj, attention.k_proj, attention.v_proj], dtype),
        "attention_output": ([attention.out_proj], dtype),
        "intermediate": ([feed_forward.intermediate_dense], dtype),
        "output": ([feed_forward.output_dense], dtype),
        "attention_norm": ([layer.layer_norm], torch.float32),
        "feed_forward_norm": ([layer.final_layer_norm], torch.float32),
    }
    specs: dict[str, WeightSpec] = {}
    if hasattr(attention, "gru_rel_pos_linear"):
        modules["gate"] = ([attention.gru_rel_pos_linear], dtype)
        specs["gate.scale"] = ([attention.gru_rel_pos_const], torch.float32)
    for name, (group, group_dtype) in modules.items():
        specs[f"{name}.weight"] = ([module.weight for module in group], group_dtype)
        specs[f"{name}.bias"] = ([module.bias for module in group], group_dtype)
    return WeightCache(specs, merge_matrices=ops.is_launch_bound)


class TransformerLayer:
    """A `LayerFunction`: pre-norm if `config.do_stable_layer_norm` is set, else post-norm."""

    def __init__(self, config: Any, ops: Ops) -> None:
        self._ops, self._activation = ops, get_activation(config.hidden_act)
        self._is_pre_norm, self._eps = config.do_stable_layer_norm, config.layer_norm_eps
        self._head_count = config.num_attention_heads
        self._dropout_probabilities = {
            DropoutSite.ATTENTION_WEIGHTS: config.attention_dropout,
            DropoutSite.ATTENTION_OUTPUT: config.hidden_dropout,
            DropoutSite.ACTIVATION: config.activation_dropout,
            DropoutSite.FEED_FORWARD_OUTPUT: config.hidden_dropout,
        }

    def __call__(
        self, index: int, weights: dict[str, Tensor], hidden_states: Tensor, inputs: LayerInputs
    ) -> Tensor:
        """fp32 [rows, hidden] to the same."""
        ops = self._ops

        def get_dropout(site: DropoutSite) -> Dropout | None:
            return make_dropout(self._dropout_probabilities[site], inputs.dropout_seed, site, index)

        def get_norm(name: str) -> Norm:
            return Norm(weights[f"{name}.weight"], weights[f"{name}.bias"], self._eps)

        def project(name: str, values: Tensor) -> Tensor:
            return F.linear(values, weights[f"{name}.weight"], weights[f"{name}.bias"])

        def attend(values: Tensor) -> Tensor:
            qkv = project("qkv", values).unflatten(1, (3, self._head_count, -1))
            gate = None
            if inputs.position_bias is not None:
                parameters = Gate(*(weights[f"gate.{name}"] for name in Gate._fields))
                gate = ops.compute_gate(values.unflatten(1, (self._head_count, -1)), parameters)
            dropout = get_dropout(DropoutSite.ATTENTION_WEIGHTS)
            context = ops.attention(qkv, inputs.attention_plan, gate, inputs.position_bias, dropout)
            return project("attention_output", context.flatten(1))

        def feed_forward(values: Tensor) -> Tensor:
            dropout = get_dropout(DropoutSite.ACTIVATION)
            intermediate = ops.dropout(project("intermediate", values), dropout, self._activation)
            return project("output", intermediate)

        first_dropout = get_dropout(DropoutSite.ATTENTION_OUTPUT)
        second_dropout = get_dropout(DropoutSite.FEED_FORWARD_OUTPUT)
        first_norm, second_norm = get_norm("attention_norm"), get_norm("feed_forward_norm")
        if self._is_pre_norm:
            branch = attend(ops.layer_norm(hidden_states, first_norm, ops.dtype))
            hidden_states, normalized = ops.add_dropout_norm(
                hidden_states, branch, first_dropout, second_norm, ops.dtype
            )
            return ops.add_dropout(hidden_states, feed_forward(normalized), second_dropout)
        branch = attend(hidden_states.to(ops.dtype))
        _, hidden_states = ops.add_dropout_norm(
            hidden_states, branch, first_dropout, first_norm, torch.float32
        )
        branch = feed_forward(hidden_states.to(ops.dtype))
        _, hidden_states = ops.add_dropout_norm(
            hidden_states, branch, second_dropout, second_norm, torch.float32
        )
        return hidden_states
