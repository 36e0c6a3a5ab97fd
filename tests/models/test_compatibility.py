"""A saved config keeps the meaning that it had under the library versions that wrote it."""

import pytest
import torch

import raytrainer
from raytrainer import demo
from raytrainer.models.builder import load_classifier, to_pretrained
from raytrainer.models.compatibility import get_minimum_transformers_version
from raytrainer.models.pretrained import read_pretrained
from tests.models.support import (
    SAVED_LABELS,
    assert_gradients_close,
    assert_logits_close,
    build_from_directory,
    build_model,
    compute_gradients,
    make_clips,
    run_model,
    run_transformers,
    save_model,
    update_saved_config,
)
from tests.support import assert_close, train_in_process, train_until_interrupted

CLIPS = make_clips(4000)


def load_model(directory):
    return load_classifier(read_pretrained(str(directory)))


def compute_expected_logits(model, includes_final_norm):
    """The head's formula, over the hidden states of transformers' encoder."""
    network = model.network
    inputs = model.preprocessor(CLIPS[0].values.numpy(), sampling_rate=16000, return_tensors="pt")
    output = network.base_model(inputs["input_values"], output_hidden_states=True)
    states = list(output.hidden_states)
    assert not torch.allclose(states[-1], output.last_hidden_state)
    if includes_final_norm:
        states[-1] = output.last_hidden_state
    mixed = torch.einsum("l,lbfh->bfh", network.layer_weights.softmax(0), torch.stack(states))
    return network.classifier(network.projector(mixed).mean(1))


@pytest.mark.parametrize(
    ("version", "tie_value", "includes_final_norm"),
    [
        ("4.12.0.dev0", None, True),
        ("5.2.0", False, True),
        ("5.15.1", None, True),
        ("5.16.0", None, False),
        ("5.17.0", True, False),
        ("5.18.0", True, True),
        ("5.27.1", None, False),
        (None, None, False),
        (None, True, True),
    ],
)
def test_layer_mix_follows_saved_version(tmp_path, version, tie_value, includes_final_norm):
    expected = compute_expected_logits(save_model(tmp_path, style="large"), includes_final_norm)
    update_saved_config(tmp_path, transformers_version=version, tie_last_hidden_states=tie_value)
    model = load_model(tmp_path)
    worker_model = load_classifier(to_pretrained(model))
    for candidate in (model, worker_model, build_from_directory(tmp_path, SAVED_LABELS)):
        assert_logits_close(run_model(candidate, CLIPS), expected)
    assert get_minimum_transformers_version(model) == (
        "5.18.0" if includes_final_norm else "5.16.0"
    )


@pytest.mark.parametrize("ops", ["cpu", "reference", "fused"])
def test_normalized_last_state_matches_transformers_on_each_path(ops):
    model = build_model(style="large", ops=ops, num_hidden_layers=1, tie_last_hidden_states=True)
    model.freeze("none")
    expected, actual = run_transformers(model, CLIPS), run_model(model, CLIPS)
    assert_logits_close(actual, expected)
    gradients = compute_gradients(model, actual)
    assert "wavlm.encoder.layer_norm.weight" in gradients
    assert_gradients_close(gradients, compute_gradients(model, expected))


def test_earlier_layer_mix_survives_resume_and_export(tmp_path, make_config):
    directory = tmp_path / "saved"
    expected = compute_expected_logits(
        save_model(directory, sorted(demo.FORMANTS), style="large"), includes_final_norm=True
    )
    update_saved_config(directory, transformers_version="4.57.1")
    config = make_config(
        {
            "model.encoder": directory,
            "train": {"max_steps": 3, "lr": 1e-12, "head_lr": 1e-12, "calibrate": False},
        }
    )
    train_until_interrupted(config, stop_step=2)
    exported = load_model(train_in_process(config).model_path)
    assert_logits_close(run_model(exported, CLIPS), expected)
    assert_logits_close(run_transformers(exported, CLIPS), expected)


def test_keys_that_earlier_releases_inherited_are_ignored(tmp_path):
    saved = save_model(tmp_path, style="large")
    expected = run_transformers(saved, CLIPS)[0].softmax(0)
    inherited = {"problem_type": "regression", "pooling_mode": "max"}
    update_saved_config(tmp_path, raytrainer={"model": {"window_seconds": 30}}, **inherited)
    (prediction,) = raytrainer.load(tmp_path, device="cpu").predict(CLIPS[0].values.numpy(), 16000)
    assert_close(torch.tensor(list(prediction["scores"].values())), expected.detach(), 1e-5)


def test_problem_type_that_is_set_on_a_current_export_applies(tmp_path, corpus):
    build_from_directory(corpus / "encoder").network.save_pretrained(tmp_path)
    update_saved_config(tmp_path, problem_type="regression")
    model = load_model(tmp_path)
    assert model.config.problem_type == "regression"
    assert get_minimum_transformers_version(model) == "4.57.1"
