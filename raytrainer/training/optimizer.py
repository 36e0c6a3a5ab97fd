"""AdamW with clipping, loss scaling, and the skipping of steps whose gradient is not finite."""

import itertools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from raytrainer.config import TrainConfig
from raytrainer.errors import NonFiniteError
from raytrainer.models.packed_model import PackedModel
from raytrainer.runs.state import TrainingState

MAX_CONSECUTIVE_SKIPS = 10
_LOSS_SCALE_GROWTH_INTERVAL = 1000
_STATE_KEYS = ("exp_avg", "exp_avg_sq", "step")


def get_trainable_weights(model: PackedModel) -> dict[str, Tensor]:
    """Return the weights of `model` that are not frozen, by their transformers names."""
    return {name: value for name, value in model.network.named_parameters() if value.requires_grad}


class Optimizer:
    def __init__(self, model: PackedModel, config: TrainConfig, state: TrainingState) -> None:
        self._config, self._state = config, state
        self._model, self._parameters = model, list(model.parameters())
        self._parameter_names = {
            parameter: name for name, parameter in get_trainable_weights(model).items()
        }
        # The fp16 loss scale is updated on the device, so that no step waits for the last one.
        self._is_scaled = model.ops.dtype == torch.float16
        self._scale = torch.tensor(state.loss_scale, device=model.ops.device)
        self._steps_at_scale = self._scale.new_tensor(state.steps_at_this_scale, dtype=torch.int32)
        groups: dict[tuple[bool, bool], list[Tensor]] = {}
        for flat in model.flat_parameters:
            name = self._parameter_names[flat.members[0]]
            in_head = not name.startswith(model.network.base_model_prefix)
            is_matrix = flat.members[0].dim() > 1 and name.endswith("weight")
            groups.setdefault((in_head, is_matrix), []).append(flat.parameter)
        self._adamw = torch.optim.AdamW(
            [
                {
                    "params": members,
                    "in_head": in_head,
                    "weight_decay": config.weight_decay * is_matrix,
                }
                for (in_head, is_matrix), members in groups.items()
            ],
            fused=True,
        )

    @property
    def loss_scale(self) -> Tensor | float:
        return self._scale if self._is_scaled else 1.0

    def step(self, encoder_lr: float, head_lr: float) -> Tensor:
        """Update the weights, unless the gradient is not finite, without waiting for the device.

        Returns the arguments of `record_step` as a tensor on the device. All workers hold the same
        gradient, so they agree. A dropped layer has no gradient, and keeps its weights and moments.
        """
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        for group in self._adamw.param_groups:
            group["lr"] = head_lr if group["in_head"] else encoder_lr
        # The fused kernel skips and divides by these itself, which saves a pass over memory.
        divisor = (norm / (self._config.max_grad_norm or math.inf)).clamp(min=self.loss_scale)
        overflowed = (~norm.isfinite()).float()
        vars(self._adamw).update(grad_scale=divisor, found_inf=overflowed)
        self._adamw.step()
        self._adamw.zero_grad()
        if self._is_scaled:
            torch._amp_update_scale_(
                self._scale, self._steps_at_scale, overflowed, 2, 0.5, _LOSS_SCALE_GROWTH_INTERVAL
            ).clamp_(min=1)
        return torch.stack([overflowed, self._scale, self._steps_at_scale.float()])

    def record_step(self, overflowed: float, loss_scale: float, steps_at_scale: float) -> None:
        """Update the run's state with the values that `step` returned."""
        state = self._state
        if not overflowed:
            state.skipped_in_a_row = 0
        elif not self._is_scaled or state.loss_scale <= 1:  # else a lower scale may still help
            state.skipped_in_a_row += 1
        state.skipped_steps += bool(overflowed)
        state.loss_scale, state.steps_at_this_scale = loss_scale, int(steps_at_scale)
        if state.skipped_in_a_row >= MAX_CONSECUTIVE_SKIPS:
            raise make_non_finite_error(
                f"The gradient was not finite for {MAX_CONSECUTIVE_SKIPS} consecutive steps"
            )

    def state_dict(self) -> dict[str, Tensor]:
        """Return AdamW's state as `parameter name/key`. A layer that never ran has none."""
        states = [self._adamw.state.get(parameter, {}) for parameter in self._parameters]
        return {
            f"{name}/{key}": value
            for key in _STATE_KEYS
            for name, value in self._model.split_by_name(s.get(key) for s in states).items()
        }

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        for flat, key in itertools.product(self._model.flat_parameters, _STATE_KEYS):
            tensor_names = [f"{self._parameter_names[member]}/{key}" for member in flat.members]
            if tensor_names[0] in tensors:
                parts = [tensors[name].to(flat.parameter.device) for name in tensor_names]
                self._adamw.state[flat.parameter][key] = flat.join(
                    parts[:1] if key == "step" else parts
                )


def make_non_finite_error(cause: str) -> NonFiniteError:
    return NonFiniteError(
        f"{cause}. Try a lower train.lr or train.precision=fp32, with a new `name`."
    )
