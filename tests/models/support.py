"""Small random models on each implementation of `Ops`, and transformers as their oracle."""

import json

import numpy as np
import torch
import transformers

from raytrainer import demo
from raytrainer.config import load_config
from raytrainer.models.batch import ClipInput
from raytrainer.models.builder import build_classifier
from raytrainer.models.packed_model import PackedModel
from raytrainer.models.pretrained import read_pretrained
from raytrainer.ops import create_ops
from raytrainer.ops.reference import ReferenceOps

UTTERANCE_HEAD, FRAME_HEAD = "ForSequenceClassification", "ForAudioFrameClassification"
SAVED_LABELS = ["c", "a", "b"]
STYLES = {
    "base": {},
    "large": {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True},
}
NO_DROPOUT = dict.fromkeys(
    ("hidden_dropout", "attention_dropout", "activation_dropout", "layerdrop"), 0.0
)
# Without a GPU, the reference operations run on the CPU, and the fused ones in the interpreter.
GPU_OR_CPU = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
OPS_NAMES = ["cpu", "reference", "fused"]
torch.backends.cudnn.allow_tf32 = False


def make_ops(name, dtype=torch.float32):
    if name == "reference":
        return ReferenceOps(GPU_OR_CPU, dtype)
    device = torch.device("cpu") if name == "cpu" else GPU_OR_CPU
    return create_ops(device, dtype, fused=name == "fused")


def build_model(
    family="WavLM",
    style="base",
    head="ForSequenceClassification",
    normalize=True,
    ops="cpu",
    **overrides,
):
    torch.manual_seed(0)
    settings = demo.SMALL_ENCODER_CONFIG | STYLES[style] | NO_DROPOUT
    # Few heads, since the time in Triton's interpreter is proportional to their number.
    settings |= {"num_labels": 3, "use_weighted_layer_sum": True, "num_attention_heads": 2}
    settings |= overrides
    config = getattr(transformers, f"{family}Config")(**settings)
    network = getattr(transformers, family + head)(config)
    with torch.no_grad():
        for parameter in network.parameters():  # so that no bias is zero and no norm weight is one
            parameter.add_(0.05 * torch.randn_like(parameter))
    model = PackedModel(network, transformers.Wav2Vec2FeatureExtractor(do_normalize=normalize))
    model.set_ops(make_ops(ops))
    return model


def save_model(directory, labels=SAVED_LABELS, **settings):
    """Save `build_model(**settings)` as transformers would, and return it."""
    model = build_model(num_labels=len(labels), id2label=dict(enumerate(labels)), **settings)
    model.network.save_pretrained(directory)
    model.preprocessor.save_pretrained(directory)
    return model


def update_saved_config(directory, **values):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def build_from_directory(
    directory, labels=("a", "b"), head=UTTERANCE_HEAD, seed=0, **model_settings
):
    """Return the model with which a run would start from `directory`."""
    config = load_config({"data": {"train": "unused"}, "model": model_settings, "seed": seed})
    return build_classifier(read_pretrained(str(directory)), config, head, list(labels))


def make_clips(*sample_counts):
    rng = np.random.default_rng(0)
    waveforms = (rng.normal(0.02, 0.1, count).astype(np.float32) for count in sample_counts)
    return [ClipInput(torch.from_numpy(waveform)) for waveform in waveforms]


def run_model(model, clips, masks=None, dropped_layers=frozenset()):
    return model(model.pack_on_device(clips, masks), dropped_layers)


def run_transformers(model, clips):
    """Return the logits of transformers' forward pass, which runs on one clip at a time."""
    logits = []
    for clip in clips:
        inputs = model.preprocessor(clip.values.numpy(), sampling_rate=16000, return_tensors="pt")
        output = model.network(inputs["input_values"].to(model.ops.device))
        logits.append(output.logits.flatten(0, -2))
    return torch.cat(logits)


def compute_gradients(model, logits):
    model.zero_grad()
    model.network.zero_grad()
    logits.sin().sum().backward()
    return get_gradients(model)


def get_gradients(model):
    """Return the gradients by name, after either the packed or transformers' backward pass."""
    gradients = {
        name: parameter.grad
        for name, parameter in model.network.named_parameters()
        if parameter.grad is not None
    }
    return {
        name: value.clone() for name, value in sorted((gradients | model.get_gradients()).items())
    }


def assert_gradients_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        tolerance = 1e-5 + 2e-4 * value.abs().max().item()
        torch.testing.assert_close(actual[name], value, rtol=0, atol=tolerance, msg=name)


def assert_logits_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, check_device=False)
