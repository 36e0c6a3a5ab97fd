"""Saved heads predict as in transformers, or are refused by name and replaced in training."""

import logging

import pytest
import safetensors.torch
import torch
import transformers

import raytrainer
from raytrainer import InputError, demo
from raytrainer.models.builder import load_classifier, to_pretrained
from raytrainer.models.pretrained import read_pretrained
from tests.models.support import (
    FRAME_HEAD,
    SAVED_LABELS,
    STYLES,
    UTTERANCE_HEAD,
    assert_logits_close,
    build_from_directory,
    make_clips,
    run_model,
    run_transformers,
    save_model,
    update_saved_config,
)
from tests.support import assert_close

CLIPS = make_clips(4000)


def predict_clip(directory):
    (prediction,) = raytrainer.load(directory, device="cpu").predict(CLIPS[0].values.numpy(), 16000)
    return prediction


def update_saved_weights(directory, updates):
    """Add the tensors of `updates`, and remove those whose value is None."""
    path = directory / "model.safetensors"
    weights = safetensors.torch.load(path.read_bytes()) | updates
    safetensors.torch.save_file({k: v for k, v in weights.items() if v is not None}, path)


def assert_refused_and_replaced(directory, message, caplog, head=UTTERANCE_HEAD):
    """Assert that `predict` refuses `directory`. Return the model that `train` starts from."""
    with pytest.raises(InputError, match=message):
        raytrainer.load(directory)
    with caplog.at_level(logging.INFO, "raytrainer"):
        model = build_from_directory(directory, SAVED_LABELS, head)
    assert model.head_is_new
    assert "The head is new" in caplog.text and message in caplog.text
    load_classifier(to_pretrained(model))  # the cause of the refusal is not inherited
    return model


@pytest.mark.parametrize(
    ("labels", "problem_type"), [(SAVED_LABELS, "regression"), (["arousal"], None)]
)
def test_regression_head_predicts_raw_values(tmp_path, labels, problem_type):
    saved = save_model(tmp_path, labels, problem_type=problem_type)
    expected = dict(zip(labels, run_transformers(saved, CLIPS)[0].tolist(), strict=True))
    prediction = predict_clip(tmp_path)
    assert prediction["values"] == pytest.approx(expected, abs=1e-5)
    assert not {"label", "scores"} & prediction.keys()


def test_multi_label_head_predicts_sigmoid_scores(tmp_path):
    saved = save_model(tmp_path, problem_type="multi_label_classification")
    saved.network.classifier.bias.data = torch.tensor([2.0, -1000, 1])
    saved.network.save_pretrained(tmp_path)
    expected = run_transformers(saved, CLIPS)[0].sigmoid().tolist()
    prediction = predict_clip(tmp_path)
    assert [prediction["scores"][label] for label in SAVED_LABELS] == pytest.approx(
        expected, abs=1e-5
    )
    assert prediction["labels"] == ["c", "b"]


@pytest.mark.parametrize("problem_type", ["regression", "multi_label_classification"])
def test_other_problem_types_are_not_evaluated_or_inherited(tmp_path, corpus, problem_type):
    labels = sorted(demo.FORMANTS)
    save_model(tmp_path, labels, problem_type=problem_type)
    with pytest.raises(InputError, match=f"problem_type {problem_type}"):
        raytrainer.load(tmp_path).evaluate(corpus / "test.csv")
    model = build_from_directory(tmp_path, labels)
    assert model.head_is_new and model.config.problem_type is None


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"architectures": ["WavLMForSpeechClassification"]}, "WavLMForSpeechClassification"),
        ({"architectures": ["MyWavLMForSequenceClassification"]}, "MyWavLM"),
        ({"architectures": None}, "not named in config.json"),
        ({"auto_map": {"AutoModel": "custom.WavLMForSequenceClassification"}}, "auto_map"),
        ({"pooling_mode": "max"}, "pooling_mode: max"),
        ({"use_attention_pooling": True}, "use_attention_pooling"),
        ({"id2label": {1: "a", 2: "b", 3: "c"}}, "id2label"),
        ({"id2label": {0: "a", 1: "a", 2: "b"}}, "id2label"),
        ({"use_weighted_layer_sum": False}, "unexpected: layer_weights"),
    ],
)
def test_config_of_another_head_is_refused(tmp_path, caplog, values, message):
    save_model(tmp_path)
    update_saved_config(tmp_path, **values)
    assert_refused_and_replaced(tmp_path, message, caplog)


@pytest.mark.parametrize(
    ("updates", "message"),
    [
        (
            {"classifier.weight": None, "classifier.dense.weight": torch.ones(64, 64)},
            "classifier.dense.weight",
        ),
        ({"attention_pool.weight": torch.ones(1, 64)}, "unexpected: attention_pool.weight"),
        ({"encoder.layer_norm.weight": torch.ones(64)}, "unexpected: encoder.layer_norm.weight"),
        ({"projector.bias": None}, "missing: projector.bias"),
        ({"layer_weights": None}, "missing: layer_weights"),
        ({"projector.weight": torch.ones(32, 128)}, "wrong shape: projector.weight"),
    ],
)
def test_tensors_of_another_head_are_refused(tmp_path, caplog, updates, message):
    saved = save_model(tmp_path)
    update_saved_weights(tmp_path, updates)
    model = assert_refused_and_replaced(tmp_path, message, caplog)
    assert_close(model.network.base_model.state_dict(), saved.network.base_model.state_dict())


@pytest.mark.parametrize("architecture", ["WavLMForXVector", "WavLMForCTC"])
def test_other_transformers_heads_are_refused(tmp_path, caplog, architecture):
    config = transformers.WavLMConfig(**demo.SMALL_ENCODER_CONFIG, tdnn_dim=[8] * 5)
    saved = getattr(transformers, architecture)(config)
    saved.save_pretrained(tmp_path)
    model = assert_refused_and_replaced(tmp_path, architecture, caplog)
    assert_close(model.network.base_model.state_dict(), saved.base_model.state_dict())


def test_multi_label_frame_head_is_refused(tmp_path, caplog):
    save_model(tmp_path, head=FRAME_HEAD, problem_type="multi_label_classification")
    assert_refused_and_replaced(tmp_path, "multi_label_classification", caplog, FRAME_HEAD)


def test_unused_mask_embedding_and_mean_pooling_keys_are_accepted(tmp_path):
    saved = save_model(tmp_path, pooling_mode="mean", pooler_dropout=0.1)
    update_saved_weights(tmp_path, {"wavlm.masked_spec_embed": None})
    model = load_classifier(read_pretrained(str(tmp_path)))
    assert_logits_close(run_model(model, CLIPS), run_transformers(saved, CLIPS))
    assert not build_from_directory(tmp_path, SAVED_LABELS).head_is_new


@pytest.mark.parametrize("head", [UTTERANCE_HEAD, FRAME_HEAD])
@pytest.mark.parametrize("has_saved_mix", [True, False])
@pytest.mark.parametrize("style", STYLES)
def test_head_is_kept_only_with_its_logits(tmp_path, style, has_saved_mix, head):
    saved = save_model(tmp_path, style=style, head=head, use_weighted_layer_sum=has_saved_mix)
    expected = run_transformers(saved, CLIPS)[:, [1, 2, 0]]
    for layer_mix in (True, False):
        model = build_from_directory(tmp_path, "abc", head, layer_mix=layer_mix)
        assert model.head_is_new == (has_saved_mix and not layer_mix)
        if not model.head_is_new:
            assert_logits_close(run_model(model, CLIPS), expected)
            assert_logits_close(run_transformers(model, CLIPS), expected)
    assert build_from_directory(tmp_path, "abc", head, layers=2).head_is_new
