import json
import logging
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from raytrainer import InputError, demo, load
from tests.models.support import FRAME_HEAD, UTTERANCE_HEAD, build_from_directory
from tests.support import assert_close

CONV_PREFIX = "encoder.pos_conv_embed.conv."


@pytest.fixture
def encoder(corpus, tmp_path):
    return shutil.copytree(corpus / "encoder", tmp_path / "encoder")


def read_weights(directory):
    weights = safetensors.torch.load_file(directory / "model.safetensors")
    return {name: value.clone() for name, value in weights.items()}


def convert_to_legacy_names(weights):
    legacy_names = {
        CONV_PREFIX + "parametrizations.weight.original0": CONV_PREFIX + "weight_g",
        CONV_PREFIX + "parametrizations.weight.original1": CONV_PREFIX + "weight_v",
    }
    return {legacy_names.get(name, name): value for name, value in weights.items()}


def test_safetensors_and_legacy_pickle_load_the_same_weights(encoder):
    expected = transformers.AutoModel.from_pretrained(encoder).state_dict()
    assert_close(build_from_directory(encoder).network.base_model.state_dict(), expected)
    renamed = convert_to_legacy_names(expected)
    assert CONV_PREFIX + "weight_g" in renamed
    torch.save({f"wavlm.{k}": v for k, v in renamed.items()}, encoder / "pytorch_model.bin")
    (encoder / "model.safetensors").unlink()
    assert_close(build_from_directory(encoder).network.base_model.state_dict(), expected)


def test_sharded_weights_load(encoder, tmp_path):
    model = transformers.AutoModel.from_pretrained(encoder)
    model.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    assert_close(
        build_from_directory(tmp_path / "shards").network.base_model.state_dict(),
        model.state_dict(),
    )


def test_missing_weight_is_reported_and_missing_mask_embedding_is_seeded(encoder):
    weights = read_weights(encoder)
    del weights["masked_spec_embed"]
    safetensors.torch.save_file(weights, encoder / "model.safetensors")
    embeddings = [
        build_from_directory(encoder, seed=seed).network.base_model.masked_spec_embed
        for seed in (0, 0, 1)
    ]
    assert torch.equal(embeddings[0], embeddings[1]) and not torch.equal(
        embeddings[0], embeddings[2]
    )
    del weights["encoder.layers.2.attention.k_proj.weight"]
    safetensors.torch.save_file(weights, encoder / "model.safetensors")
    with pytest.raises(InputError, match=r"layers\.2\.attention\.k_proj\.weight is missing"):
        build_from_directory(encoder)
    assert len(build_from_directory(encoder, layers=2).network.base_model.encoder.layers) == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_type": "whisper"}, "'whisper' model"),
        ({"add_adapter": True}, "add_adapter"),
        ({"hidden_size": 32}, "has shape"),
    ],
)
def test_unsupported_or_mismatched_architecture_is_rejected(encoder, overrides, message):
    config = json.loads((encoder / "config.json").read_text())
    (encoder / "config.json").write_text(json.dumps(config | overrides))
    with pytest.raises(InputError, match=message):
        build_from_directory(encoder)


def test_out_of_range_layer_settings_and_missing_models_are_rejected(encoder):
    with pytest.raises(InputError, match=r"model\.layers is 9"):
        build_from_directory(encoder, layers=9)
    with pytest.raises(InputError, match=r"model\.freeze is 3"):
        build_from_directory(encoder, layers=2, freeze=3)
    for name in (encoder / "missing", "missing/model"):
        with pytest.raises(InputError, match=str(name)):
            build_from_directory(name)


class CreateFileOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_code_in_pickle_is_not_executed(encoder, tmp_path):
    (encoder / "model.safetensors").unlink()
    torch.save({"x": CreateFileOnUnpickle(tmp_path / "executed")}, encoder / "pytorch_model.bin")
    with pytest.raises(InputError, match="more than plain tensors"):
        build_from_directory(encoder)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("labels", "head", "message"),
    [
        (["a", "b"], UTTERANCE_HEAD, "head of"),
        (["a", "c"], UTTERANCE_HEAD, "other labels"),
        (["a", "b", "c"], UTTERANCE_HEAD, "other labels"),
        (["a", "b"], FRAME_HEAD, "another task"),
    ],
)
def test_head_is_reused_only_for_same_task_and_labels(
    encoder, tmp_path, caplog, labels, head, message
):
    finetuned = transformers.AutoModelForAudioClassification.from_pretrained(
        encoder, id2label={0: "b", 1: "a"}
    )
    finetuned.save_pretrained(tmp_path / "finetuned")
    with caplog.at_level(logging.INFO, "raytrainer"):
        model = build_from_directory(tmp_path / "finetuned", labels, head)
    assert message in caplog.text
    assert_close(model.network.base_model.state_dict(), finetuned.wavlm.state_dict())
    is_reused = torch.equal(model.network.classifier.weight, finetuned.classifier.weight.flip(0))
    assert is_reused == (message == "head of")


@pytest.mark.parametrize("layout", ["published", "with_model_type", "run", "checkpoint"])
def test_encoder_loads_from_speechbrain_directory(encoder, tmp_path, layout):
    """SpeechBrain saves its wrapper's state dict, where the transformers model is `model`."""
    wrapper = torch.nn.Module()
    wrapper.model = transformers.AutoModel.from_pretrained(encoder)
    with torch.no_grad():
        wrapper.model.masked_spec_embed.fill_(7)
    root = tmp_path / "speechbrain"
    is_published = layout in ("published", "with_model_type")
    directory = root if is_published else root / "save/CKPT+2024-05-01+10-00-00+00"
    directory.mkdir(parents=True)
    weights = wrapper.state_dict()
    if is_published:
        weights = {
            f"model.{k}": v for k, v in convert_to_legacy_names(wrapper.model.state_dict()).items()
        }
        (root / "config.json").write_text('{"speechbrain_interface": "Speech_Emotion_Diarization"}')
    if layout == "with_model_type":
        (root / "config.json").write_text('{"model_type": "wav2vec2"}')
    torch.save(weights, directory / "wav2vec2.ckpt")
    torch.save({"0.w.weight": torch.zeros(4, 64)}, directory / "model.ckpt")
    (root / "hyperparams.yaml").write_text(
        f"__set_seed: !apply:os.mkdir [{tmp_path}/executed]\nwav2vec2_hub: {encoder}\n"
        "wav2vec2: !new:speechbrain.lobes.models.huggingface_transformers.wavlm.WavLM\n"
        "  source: !ref <wav2vec2_hub>\n  output_norm: True\n"
    )
    model = build_from_directory(directory if layout == "checkpoint" else root)
    assert_close(model.network.base_model.state_dict(), wrapper.model.state_dict())
    assert model.head_is_new
    with pytest.raises(InputError, match="its architecture is SpeechBrain"):
        load(directory)
    assert not (tmp_path / "executed").exists()


def test_hubert_incompatible_with_wav2vec2_is_rejected_for_frame_task(tmp_path):
    demo.write_encoder(tmp_path, "Hubert", **demo.SMALL_ENCODER_CONFIG, feat_proj_layer_norm=False)
    assert build_from_directory(tmp_path).config.model_type == "hubert"
    with pytest.raises(InputError, match="feat_proj_layer_norm"):
        build_from_directory(tmp_path, head=FRAME_HEAD)
