import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from raytrainer.models.batch import ClipInput, Stage
from raytrainer.models.linear_probe import fit_head
from tests.models.support import build_model, run_model
from tests.support import assert_close, get_checkpoint_store, train_in_process


def compute_logits(model, states):
    return run_model(model, [ClipInput(states, Stage.STATES)])


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForAudioFrameClassification"])
def test_fitted_head_matches_scikit_learn_on_standardized_states(head):
    model, rng = build_model(head=head, use_weighted_layer_sum=False), np.random.default_rng(0)
    targets = np.arange(90) % 3
    states = 3 + 0.05 * (rng.normal(size=(90, 64)) + np.eye(64)[targets])
    state_tensor = torch.from_numpy(states[:, None]).float()
    head_weights = fit_head(
        model, state_tensor, torch.from_numpy(targets), torch.ones(90), lambda: None
    )
    model.network.load_state_dict(head_weights, strict=False)
    oracle = make_pipeline(StandardScaler(), LogisticRegression(alpha=10, tol=1e-8))
    expected = oracle.fit(states, targets).predict_proba(states)
    assert compute_logits(model, state_tensor).softmax(1).detach().numpy() == pytest.approx(
        expected, abs=0.003
    )


def test_layer_mix_selects_informative_layer_with_low_variance():
    model, targets = build_model(), torch.arange(120) % 3
    states = torch.randn(120, 4, 64) * torch.tensor([1, 0.01, 100, 5])[:, None]
    states[:, 1] += 0.02 * torch.randn(3, 64)[targets]
    head_weights = fit_head(model, states[:60], targets[:60], torch.ones(60), lambda: None)
    model.network.load_state_dict(head_weights, strict=False)
    assert torch.equal(compute_logits(model, states[60:]).argmax(1), targets[60:])


def test_probe_fits_new_head_but_not_pretrained_head(make_config, corpus):
    settings = {
        "data.valid": corpus / "train.csv",
        "data.allow_overlap": True,
        "train.calibrate": False,
        "train": {"epochs": 1, "lr": 0, "head_lr": 1e-12},
    }
    fitted = train_in_process(make_config(settings))
    unfitted = train_in_process(
        make_config(settings | {"name": "unfitted", "train.fit_head": False})
    )
    assert fitted.metrics["valid"]["loss"] < 0.9 * unfitted.metrics["valid"]["loss"]
    pretrained = make_config(
        settings | {"name": "pretrained", "model.encoder": fitted.path, "seed": 1}
    )
    assert_close(
        train_in_process(pretrained).metrics["valid"]["loss"], fitted.metrics["valid"]["loss"], 1e-5
    )
    checkpoint = get_checkpoint_store(pretrained).read_checkpoint("launch-0001/step-00000000")
    assert not checkpoint.state["head_is_new"]


def test_probe_fits_more_classes_than_projector_units():
    model, targets = build_model(num_labels=40), torch.arange(200) % 40
    states = 9 + torch.randn(40, 1, 64)[targets] + 0.3 * torch.randn(200, 4, 64)
    head_weights = fit_head(model, states, targets, torch.ones(200), lambda: None)
    model.network.load_state_dict(head_weights, strict=False)
    assert torch.equal(compute_logits(model, states).argmax(1), targets)
