import contextlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from safetensors.torch import load_file
from scipy import special

import raytrainer
from raytrainer.data.corpus import Clip, Corpus
from raytrainer.inference.windowed_inference import WindowedInference
from raytrainer.models.frame_spec import FrameSpec
from raytrainer.tasks import TASKS
from raytrainer.training import calibration
from raytrainer.training.calibration import OutputSample, OutputSampler, fit_temperature
from tests.support import assert_close, train_in_process, train_until_interrupted


def make_samples(logits, targets):
    return [OutputSample(logits[[index]], targets[[index]]) for index in range(len(targets))]


@pytest.mark.parametrize("expected", [0.5, 1, 8])
def test_temperature_of_scaled_log_probabilities_is_recovered(expected):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (4000, 5))
    targets = (logits + rng.gumbel(size=logits.shape)).argmax(1)  # samples from the softmax
    temperature = fit_temperature(make_samples(logits * expected, targets))
    assert temperature == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("margin", [0.01, 3, 50])
@pytest.mark.parametrize("clip_count", [1, 6, 100])
def test_perfectly_separated_clips_do_not_give_certainty(margin, clip_count):
    targets = np.arange(clip_count) % 3
    logits = np.eye(3)[targets] * margin
    temperature = fit_temperature(make_samples(logits, targets))
    assert temperature >= 0.25
    assert special.softmax(logits[0] / temperature).max() < 0.999


def test_confident_model_at_chance_level_is_calibrated_to_nearly_uniform():
    rng = np.random.default_rng(0)
    logits, targets = rng.normal(0, 10, (60, 4)), rng.integers(4, size=60)
    log_probabilities = special.log_softmax(
        logits / fit_temperature(make_samples(logits, targets)), 1
    )
    assert -log_probabilities[range(60), targets].mean() < np.log(4) + 0.05


@pytest.mark.parametrize(
    ("task_name", "clip_count", "output_count"), [("utterance", 10_000, 1), ("frame", 10, 9000)]
)
def test_sample_of_1000_classes_is_bounded_and_spans_the_split(task_name, clip_count, output_count):
    task = TASKS[task_name](list(map(str, range(1000))), FrameSpec(16000, 320, 400), 0)
    sampler = OutputSampler(task, Corpus(pa.table({"duration": [180.0] * clip_count})))
    clip, logits = Clip("a.wav", 180, label="7"), np.zeros((output_count, 1000), np.float32)
    counts = [len(sampler.sample_outputs(i, clip, logits).logits) for i in range(clip_count)]
    assert np.reshape(counts, (10, -1)).sum(1).tolist() == [400] * 10


def test_logit_buffer_returns_its_arrays_from_disk(monkeypatch):
    monkeypatch.setattr(calibration, "_MAX_BUFFER_MEMORY_BYTES", 50)
    arrays = [np.random.default_rng(size).random((size, 3), np.float32) for size in (1, 9, 4)]
    with contextlib.closing(calibration.LogitBuffer(3)) as buffer:
        for array in arrays:
            buffer.append(array)
        np.testing.assert_equal(list(buffer), arrays)


@pytest.mark.parametrize("task", ["utterance", "frame"])
def test_temperature_is_folded_into_the_export_without_another_pass(
    make_config, corpus, monkeypatch, task
):
    compute_logits, passes = WindowedInference.compute_logits, []

    def count_pass(*arguments):
        passes.append(None)
        return compute_logits(*arguments)

    monkeypatch.setattr(WindowedInference, "compute_logits", count_pass)
    settings = {"task": task, "data.background": "ah", "train.epochs": 1}
    uncalibrated = train_in_process(
        make_config(settings | {"name": "off", "train.calibrate": False})
    )
    uncalibrated_pass_count = len(passes)
    result = train_in_process(make_config(settings))
    assert len(passes) == 2 * uncalibrated_pass_count
    assert "temperature" not in uncalibrated.metrics
    temperature = result.metrics["temperature"]
    assert temperature != pytest.approx(1, abs=0.01)

    weights, expected_weights = (
        load_file(Path(run.model_path, "model.safetensors")) for run in (result, uncalibrated)
    )
    for name in ("classifier.weight", "classifier.bias"):
        expected_weights[name] /= temperature
    assert_close(weights, expected_weights)
    expected = raytrainer.load(result.path, "fp32").evaluate(corpus / "valid.csv")
    for metric in TASKS[task].metrics:
        assert result.metrics["valid"][metric] == pytest.approx(expected[metric], abs=1e-5)


def test_temperature_is_the_same_after_an_interruption_and_a_repeated_export(make_config):
    config = make_config()
    train_until_interrupted(config, 2)
    resumed = train_in_process(config)
    Path(resumed.path, "result.json").unlink()
    for other_config in (config, make_config({"name": "uninterrupted"})):
        metrics = train_in_process(other_config).metrics
        for key in ("temperature", "valid", "test"):
            assert metrics[key] == resumed.metrics[key]
