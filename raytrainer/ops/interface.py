"""The operations that an encoder's forward is written against.

Sequences are packed: they are concatenated along dimension 0, `rows`. The residual stream is fp32.
Matrix products take and return the compute dtype, `Ops.dtype`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from raytrainer.ops.weight_cache import WeightCache


class Dropout(NamedTuple):
    """An active dropout. Kernels that do not use torch's generator hash `seed` and `site`."""

    probability: float
    seed: Tensor  # [1] int32, drawn once per forward pass
    site: int  # unique among the dropouts of one forward pass


class Norm(NamedTuple):
    """A LayerNorm over the last dimension."""

    weight: Tensor  # [width] fp32
    bias: Tensor  # [width] fp32
    eps: float


class Gate(NamedTuple):
    """The parameters of WavLM's gate on the relative position bias."""

    weight: Tensor  # [8, head_dim]
    bias: Tensor  # [8]
    scale: Tensor  # [1, heads, 1, 1] fp32


class LayerInputs(NamedTuple):
    """The inputs that all transformer layers of one forward pass share."""

    attention_plan: Any  # from `Ops.plan_attention`
    position_bias: Any  # from `Ops.prepare_position_bias`, or None
    dropout_seed: Tensor | None  # None disables dropout


Activation = Callable[[Tensor], Tensor]
# Maps `radius` to the [heads, 2 * radius + 1] bias for key-minus-query distances -radius to radius.
BiasTable = Callable[[int], Tensor]
# (layer index, weights by name, [rows, hidden] states, shared inputs) -> [rows, hidden] states
LayerFunction = Callable[[int, dict[str, Tensor], Tensor, LayerInputs], Tensor]


class LayerRunner(Protocol):
    def __call__(
        self, hidden_states: Tensor, inputs: LayerInputs, dropped_layers: frozenset[int]
    ) -> list[Tensor]:
        """Return the input and each layer's output. A dropped layer's output is its input."""


class Ops(Protocol):
    """Selected once per model, by `create_ops`, for its device and compute dtype."""

    name: str  # the value of `model.kernels` that selects it
    device: torch.device
    dtype: torch.dtype
    # True if a launch costs more than a short clip's arithmetic and runs asynchronously, as on a
    # GPU. Callers then batch as much as possible, and defer reading results.
    is_launch_bound: bool
    conv_chunk_frames: int  # how many frames the feature encoder computes at a time

    def manage_threads(self) -> AbstractContextManager[None]:
        """Return a context for long computations, in which host threads are tuned to the load."""

    def round_up_rows(self, row_count: int) -> int:
        """Return the padded row count, which limits the number of distinct shapes."""

    def plan_attention(self, lengths: np.ndarray, row_count: int) -> Any:
        """Build the index tensors of `attention` on the host.

        `lengths` are the sequences' frame counts. Rows from their sum to `row_count` are padding.
        """

    def prepare_position_bias(self, get_table: BiasTable, max_distance: int, plan: Any) -> Any:
        """Lay out a relative position bias that is constant beyond `max_distance`."""

    def attention(
        self, qkv: Tensor, plan: Any, gate: Tensor | None, bias: Any, dropout: Dropout | None
    ) -> Tensor:
        """Self-attention within each sequence, with `gate` [rows, heads] times `bias` added.

        `qkv` is [rows, 3, heads, head_dim]. Returns [rows, heads, head_dim].
        """

    def compute_gate(self, hidden_states: Tensor, gate: Gate) -> Tensor:
        """[rows, heads, head_dim] states to the [rows, heads] factor on the position bias."""

    def layer_norm(
        self, values: Tensor, norm: Norm, dtype: torch.dtype, activation: Activation | None = None
    ) -> Tensor:
        """`activation(norm(values))` for [rows, width] values, computed in fp32, as `dtype`."""

    def weight_norm(self, direction: Tensor, magnitude: Tensor) -> Tensor:
        """Scale each column of [rows, columns] `direction` to the norm in [columns] `magnitude`."""

    def dropout(
        self, values: Tensor, dropout: Dropout | None, activation: Activation | None = None
    ) -> Tensor:
        """`dropout(activation(values))` for [rows, width] values."""

    def add_dropout(self, residual: Tensor, branch: Tensor, dropout: Dropout | None) -> Tensor:
        """`residual + dropout(branch)` in fp32."""

    def add_dropout_norm(
        self,
        residual: Tensor,
        branch: Tensor,
        dropout: Dropout | None,
        norm: Norm,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        """The result of `add_dropout`, and its `layer_norm` as `dtype`."""

    def create_layer_runner(
        self, layer: LayerFunction, weights: Sequence[WeightCache], recompute: bool
    ) -> LayerRunner:
        """Return a function that applies `layer` once for each entry of `weights`.

        With `recompute`, a layer's activations are recomputed in the backward pass.
        """
