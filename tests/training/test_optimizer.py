"""The optimizer and the learning rate schedules."""

import pytest
import torch

from raytrainer.config import TrainConfig
from raytrainer.driver.preflight import run_preflight
from raytrainer.observer import Observer
from raytrainer.runs.state import TrainingState
from raytrainer.training.optimizer import Optimizer
from raytrainer.training.schedule import compute_learning_rates
from tests.support import assert_close


def test_optimizer_matches_torch_adamw_with_clipping_and_two_learning_rates(make_config):
    config = make_config({"train": {"weight_decay": 0.1, "max_grad_norm": 0.5}})
    encoder_lr, head_lr = 1e-3, 1e-2
    model = run_preflight(config, Observer()).model
    reference_network = run_preflight(config, Observer()).model.network
    parameter_groups = [
        {
            "params": [parameter],
            "lr": encoder_lr if name.startswith("wavlm") else head_lr,
            "weight_decay": 0.1 if parameter.dim() == 2 else 0.0,
        }
        for name, parameter in reference_network.named_parameters()
        if parameter.requires_grad
    ]
    optimizer = Optimizer(model, config.train, TrainingState())
    reference_optimizer = torch.optim.AdamW(parameter_groups)
    for gradient_scale in (1, 1e-4, 3):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter) * gradient_scale
        for name, gradient in model.get_gradients().items():
            reference_network.get_parameter(name).grad = gradient.clone()
        torch.nn.utils.clip_grad_norm_(reference_network.parameters(), 0.5)
        reference_optimizer.step()
        overflowed = optimizer.step(encoder_lr, head_lr)[0]
        assert not overflowed
    assert_close(model.network.state_dict(), reference_network.state_dict(), 1e-5)


@pytest.mark.parametrize(
    ("schedule", "step", "validation_errors", "expected"),
    [
        ("linear", 0, [], (0.1, 0.2)),
        ("linear", 9, [], (1, 2)),
        ("linear", 10, [], (1, 2)),
        ("linear", 55, [], (0.5, 1)),
        ("cosine", 40, [], (0.75, 1.5)),
        ("constant", 99, [], (1, 2)),
        ("newbob", 50, [0.5, 0.4, 0.3995, 0.5, 0.2], (0.9**2, 2 * 0.8**2)),
    ],
)
def test_schedule_computes_encoder_and_head_learning_rates(
    schedule, step, validation_errors, expected
):
    config = TrainConfig(schedule=schedule, lr=1, head_lr=2)
    assert compute_learning_rates(config, step, 100, validation_errors) == pytest.approx(expected)
