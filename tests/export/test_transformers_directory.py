import pytest
import soundfile
import transformers

import raytrainer
from raytrainer import TrainingError, demo
from raytrainer.export import transformers_directory
from tests.support import (
    assert_close,
    get_run_directory,
    load_last_weights,
    read_csv_rows,
    train_in_process,
)


@pytest.mark.parametrize("task", ["utterance", "frame"])
@pytest.mark.parametrize("family", ["WavLM", "Wav2Vec2", "Hubert"])
def test_exported_model_reproduces_scores_and_loads_in_transformers(
    make_config, corpus, tmp_path, family, task
):
    # The frame task also covers the large models' layout and input normalization.
    is_large, encoder = task == "frame", tmp_path / "encoder"
    layout = {"feat_extract_norm": "layer", "do_stable_layer_norm": True} if is_large else {}
    demo.write_encoder(encoder, family, is_large, **demo.SMALL_ENCODER_CONFIG, **layout)
    config = make_config(
        {"model.encoder": encoder, "task": task, "data.background": "ah", "train.epochs": 1}
    )
    result = train_in_process(config)
    classifier = raytrainer.load(result.path, "fp32")
    assert classifier.labels == ["ah", "ee", "oo"]
    scores = classifier.evaluate(corpus / "test.csv")
    assert scores == result.metrics["test"] | {"loss": pytest.approx(scores["loss"], abs=1e-6)}
    if task == "utterance":
        audio_path = read_csv_rows(corpus / "test.csv")[0]["path"]
        waveform, _ = soundfile.read(audio_path, dtype="float32")
        pipeline = transformers.pipeline("audio-classification", result.model_path, device="cpu")
        expected = {entry["label"]: entry["score"] for entry in pipeline(waveform)}
        assert classifier.predict(audio_path)[0]["scores"] == pytest.approx(expected, abs=1e-5)
    else:
        model = transformers.AutoModelForAudioFrameClassification.from_pretrained(result.model_path)
        assert model.config.id2label == {0: "ah", 1: "ee", 2: "oo"}


def test_export_with_mismatched_logits_is_not_published(make_config, monkeypatch):
    verify_logits = transformers_directory.verify_logits

    def perturb_and_verify_logits(directory, model, *arguments):
        model.network.classifier.bias.data += 1
        verify_logits(directory, model, *arguments)

    monkeypatch.setattr(transformers_directory, "verify_logits", perturb_and_verify_logits)
    config = make_config()
    with pytest.raises(TrainingError, match="logits"):
        train_in_process(config)
    assert not (get_run_directory(config) / "model").exists()
    assert not (get_run_directory(config) / "result.json").exists()


def test_exported_encoder_initializes_run_with_other_labels(make_config):
    settings = {"task": "frame", "data.background": "ah"}
    first_result = train_in_process(make_config(settings))
    second_config = make_config(
        settings
        | {
            "name": "second",
            "model.encoder": first_result.path,
            "data.label_map": {"ee": "front", "oo": "front"},
            "train.lr": 0,
        }
    )
    assert train_in_process(second_config).metrics["test"]["labels"] == ["ah", "front"]
    expected = transformers.AutoModel.from_pretrained(first_result.model_path).state_dict()
    weights = load_last_weights(second_config)
    assert_close({name: weights[f"wavlm.{name}"] for name in expected}, expected)
