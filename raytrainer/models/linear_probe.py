"""Fits the head as a logistic regression on a standardized layer mix."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrainer.models.packed_model import PackedModel

_L2_PENALTY = 10.0  # scores across speakers were flat from 1 to 100
_MAX_ITERATIONS = 200


def fit_head(
    model: PackedModel,
    states: Tensor,
    targets: Tensor,
    weights: Tensor,
    on_iteration: Callable[[], None],
) -> dict[str, Tensor]:
    """Return the head's parameters by name.

    `states` is [rows, layers, hidden]. `targets` and the loss `weights` are [rows], and an
    independent row has weight 1. An exception from `on_iteration` cancels the fit.
    """
    # In fp64 and to convergence, so that rounding errors in the states are not amplified.
    states, weights = states.double(), weights.double()
    mean = torch.tensordot(weights / weights.sum(), states, 1)
    states -= mean
    # Initialize the layer weights to 1 / RMS, so that all layers contribute equal variance.
    initial_mix = -(states.square().mean((0, 2)) + 1e-12).log() / 2
    label_count = len(model.labels)
    mix_offset, matrix, bias = (
        states.new_zeros(shape, requires_grad=True)
        for shape in (len(initial_mix), (label_count, states.shape[2]), label_count)
    )

    def standardize_mix() -> tuple[Tensor, Tensor]:
        mixed = (initial_mix + mix_offset).softmax(0) @ states
        variance = mixed.square().mean(0)
        std = (variance + 1e-3 * variance.mean() + 1e-12).sqrt()
        return mixed / std, std

    def compute_loss() -> Tensor:
        on_iteration()
        solver.zero_grad()
        logits = F.linear(standardize_mix()[0], matrix, bias)
        penalty = _L2_PENALTY * matrix.square().sum() + mix_offset.square().sum()
        penalty = penalty + 0.1 * bias.square().sum()
        loss = F.cross_entropy(logits, targets, reduction="none") @ weights + penalty / 2
        loss.backward()
        return loss.detach()

    solver = torch.optim.LBFGS(
        [mix_offset, matrix, bias],
        max_iter=_MAX_ITERATIONS,
        history_size=20,
        line_search_fn="strong_wolfe",
    )
    solver.step(compute_loss)
    with torch.no_grad():
        mix, coefficients = initial_mix + mix_offset, matrix / standardize_mix()[1]
        return _fold_into_head(model, mix, coefficients, bias, mix.softmax(0) @ mean)


def _fold_into_head(
    model: PackedModel, mix: Tensor, coefficients: Tensor, bias: Tensor, mean: Tensor
) -> dict[str, Tensor]:
    """Express `coefficients @ (states - mean) + bias` in the parameters of transformers' head."""
    head = {"classifier.weight": coefficients}
    if hasattr(model.network, "projector"):
        # Factorize evenly between the two layers. Unused projector units get zero output weights.
        projector = model.network.projector.weight.to(coefficients, copy=True)
        left, singular_values, right = torch.linalg.svd(coefficients, full_matrices=False)
        rank = min(len(coefficients) - 1, *projector.shape)  # the classes' rows sum to zero
        projector[:rank] = (singular_values.sqrt()[:, None] * right)[:rank]
        classifier = F.pad((left * singular_values.sqrt())[:, :rank], (0, len(projector) - rank))
        head |= {"projector.weight": projector, "classifier.weight": classifier}
        head["projector.bias"] = coefficients.new_zeros(len(projector))
        coefficients = classifier @ projector  # of lower rank if there are more classes than units
    head["classifier.bias"] = bias - coefficients @ mean
    if model.config.use_weighted_layer_sum:
        head["layer_weights"] = mix
    return {name: value.float() for name, value in head.items()}
