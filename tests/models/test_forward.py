"""The packed forward on each implementation of `Ops`, against transformers on each clip alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st

from raytrainer import demo
from raytrainer.models.batch import ClipInput, ClipMask, Stage
from raytrainer.models.wav2vec2.feature_encoder import get_frame_spec
from raytrainer.models.wav2vec2.masking import sample_dropped_layers, sample_mask
from raytrainer.models.wav2vec2.positional_conv import convolve_positions, plan_windows
from raytrainer.ops import bucketed_attention
from raytrainer.ops.cpu import attention as cpu_attention
from tests.models.support import (
    GPU_OR_CPU,
    OPS_NAMES,
    STYLES,
    assert_gradients_close,
    assert_logits_close,
    build_model,
    compute_gradients,
    make_clips,
    make_ops,
    run_model,
    run_transformers,
)


@pytest.fixture(params=OPS_NAMES)
def ops(request, monkeypatch):
    monkeypatch.setattr(bucketed_attention, "_LAUNCH_COST_IN_SCORES", 0)  # several buckets
    return request.param


def assert_matches_transformers(model, clips):
    actual, expected = run_model(model, clips), run_transformers(model, clips)
    assert_logits_close(actual, expected)
    assert_gradients_close(compute_gradients(model, actual), compute_gradients(model, expected))
    with torch.no_grad():
        assert_logits_close(run_model(model, clips), expected)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("family", ["WavLM", "Wav2Vec2"])
def test_logits_and_gradients_match_transformers(family, style, ops):
    model = build_model(family, style, ops=ops, num_hidden_layers=2)
    assert_matches_transformers(model, make_clips(25011, 400, 4321))


@pytest.mark.parametrize(
    ("normalize", "use_layer_mix"), [(True, True), (False, True), (True, False)]
)
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("family", ["WavLM", "Wav2Vec2", "Hubert"])
@pytest.mark.parametrize("ops", ["cpu", "reference"], indirect=True)
def test_each_variant_matches_transformers(family, style, normalize, use_layer_mix, ops):
    model = build_model(
        family, style, normalize=normalize, ops=ops, use_weighted_layer_sum=use_layer_mix
    )
    assert_matches_transformers(model, make_clips(30011, 400, 4321))


def test_other_activations_and_widths_match_transformers(ops):
    sizes = {"hidden_size": 80, "num_attention_heads": 2, "intermediate_size": 72}
    activations = {"hidden_act": "silu", "feat_extract_activation": "silu"}
    model = build_model(style="large", ops=ops, num_hidden_layers=1, **sizes, **activations)
    assert_matches_transformers(model, make_clips(9000, 500))


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("family", ["WavLM", "Wav2Vec2"])
def test_frame_logits_match_transformers(family, style):
    model = build_model(family, style, "ForAudioFrameClassification")
    assert_matches_transformers(model, make_clips(9000, 719, 720))


@pytest.mark.parametrize("ops", ["cpu", "reference"])
def test_recomputed_attention_matches_transformers(monkeypatch, ops):
    monkeypatch.setattr(cpu_attention, "_MAX_SAVED_FRAMES", 1)
    monkeypatch.setattr(bucketed_attention, "_MAX_SAVED_SCORES", 1)
    assert_matches_transformers(build_model(ops=ops), make_clips(40000, 4000))


@given(
    st.lists(st.integers(1, 50) | st.integers(1, 200), min_size=1, max_size=4),
    st.sampled_from([2, 15, 16, 127, 128]),
)
def test_positional_convolution_matches_torch(lengths, kernel_size):
    config = transformers.WavLMConfig(
        **demo.SMALL_ENCODER_CONFIG | {"num_conv_pos_embeddings": kernel_size}
    )
    module = transformers.models.wavlm.modeling_wavlm.WavLMPositionalConvEmbedding(config)
    states = torch.randn(sum(lengths), config.hidden_size)
    expected = torch.cat([module(clip[None])[0] for clip in states.split(lengths)])
    plan = plan_windows(np.array(lengths), module.conv)
    assert_logits_close(convolve_positions(module, states, plan, make_ops("cpu")), expected)


def test_time_masking_matches_transformers():
    model, clips = build_model(normalize=False, use_weighted_layer_sum=False), make_clips(16000)
    mask = sample_mask(model.config, 49, np.random.default_rng(0))
    assert mask.frames.any()
    time_indices = torch.from_numpy(mask.frames)[None]
    states = model.network.base_model(clips[0].values[None], mask_time_indices=time_indices)[0]
    expected = model.network.classifier(model.network.projector(states.mean(1)))
    assert_logits_close(run_model(model.train(), clips, [mask]), expected)


def test_gradient_checkpointing_changes_no_gradient(ops):
    model = build_model(
        hidden_dropout=0.2, attention_dropout=0.2, activation_dropout=0.2, num_hidden_layers=2
    ).train()
    gradients = []
    for gradient_checkpointing in (False, True):
        model.set_ops(make_ops(ops), gradient_checkpointing)
        torch.manual_seed(1)
        logits = run_model(model, make_clips(8000, 3000), None, frozenset({1}))
        gradients.append(compute_gradients(model, logits))
    assert_gradients_close(*gradients)


def test_dropped_layer_is_the_identity(ops):
    model, clips = build_model(ops=ops), make_clips(8000)
    logits = run_model(model, clips, None, frozenset({1}))
    assert not any(".layers.1." in name for name in compute_gradients(model, logits))
    layer = model.encoder.layers[1]
    layer.forward = lambda hidden, position_bias=None, **_: (hidden, position_bias)
    assert_logits_close(logits, run_transformers(model, clips))


@pytest.mark.parametrize("style", STYLES)
def test_short_and_silent_clips_have_finite_gradients(style, ops):
    model = build_model(style=style, ops=ops, num_hidden_layers=1).train()
    clips = [*make_clips(1, 399, 3279), ClipInput(torch.zeros(5000))]
    rng = np.random.default_rng(0)
    masks = [sample_mask(model.config, model.count_frames(clip), rng) for clip in clips]
    gradients = compute_gradients(model, run_model(model, clips, masks))
    assert all(gradient.isfinite().all() for gradient in gradients.values())


@given(st.integers(1, 400), st.floats(0.01, 1), st.integers(0, 1000))
def test_time_mask_covers_at_most_half_a_clip(frame_count, fraction, seed):
    config = transformers.WavLMConfig(mask_time_prob=fraction)
    mask = sample_mask(config, frame_count, np.random.default_rng(seed)).frames
    assert mask.sum() <= frame_count / 2
    assert mask.any() == (frame_count >= 20)


def test_channel_masks_apply_per_clip():
    model, clips = build_model(mask_feature_prob=0.2).train(), make_clips(4000, 4000)
    masks = [ClipMask(np.zeros(12, bool), np.arange(64) < count) for count in (0, 30)]
    masked, unmasked = run_model(model, clips, masks), run_model(model, clips)
    torch.testing.assert_close(masked[0], unmasked[0])
    assert not torch.allclose(masked[1], unmasked[1], atol=1e-3)


@pytest.mark.parametrize("normalize", [True, False])
@torch.no_grad()
def test_clip_does_not_depend_on_its_batch(normalize, ops):
    model = build_model(head="ForAudioFrameClassification", normalize=normalize, ops=ops)
    clip, neighbor = make_clips(8000, 20000)
    batch = [ClipInput(neighbor.values * 100), clip, neighbor]
    in_batch = run_model(model, batch).split(list(map(model.count_outputs, batch)))[1]
    assert_logits_close(in_batch, run_model(model, [clip]), 1e-4)
    assert_logits_close(in_batch, run_transformers(model, [clip]), 1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from NaN in Triton's interpreter
@torch.no_grad()
def test_nan_in_one_clip_does_not_propagate_to_other_clips(ops):
    model, clips = build_model(ops=ops), make_clips(8000, 5000, 3000)
    features = model.precompute(clips, Stage.FEATURES)
    features[1].values.fill_(torch.nan)
    assert_logits_close(run_model(model, features)[::2], run_model(model, clips)[::2], 1e-5)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_close_to_fp32(dtype, style, ops):
    if (ops, dtype, GPU_OR_CPU.type) == ("fused", torch.bfloat16, "cpu"):
        return pytest.skip("Triton's interpreter has no bf16")
    model, clips = build_model(style=style, num_hidden_layers=2), make_clips(8000, 3000)
    results = []
    for model_ops in (make_ops("cpu"), make_ops(ops, dtype)):
        model.set_ops(model_ops)
        logits = run_model(model, clips)
        gradients = compute_gradients(model, logits).values()
        results.append((logits, torch.cat([gradient.flatten() for gradient in gradients]).cpu()))
    (fp32_logits, fp32_gradient), (half_logits, half_gradient) = results
    assert_logits_close(half_logits, fp32_logits, 0.05)
    assert F.cosine_similarity(half_gradient, fp32_gradient, 0) > 0.99


def test_layerdrop_matches_configured_rate_and_keeps_first_wavlm_layer():
    rng, config = np.random.default_rng(0), transformers.WavLMConfig(layerdrop=0.25)
    samples = [sample_dropped_layers(config, rng) for _ in range(2000)]
    assert not any(0 in dropped for dropped in samples)
    assert np.mean([len(dropped) for dropped in samples]) == pytest.approx(11 * 0.25, rel=0.05)


@given(st.integers(400, 10**7))
def test_frame_spec_counts_frames_as_transformers_does(sample_count):
    config = transformers.WavLMConfig()
    count_frames = transformers.WavLMPreTrainedModel._get_feat_extract_output_lengths
    expected = count_frames(type("Model", (), {"config": config})(), sample_count)
    assert get_frame_spec(config, 16000).count_frames(sample_count) == expected


@given(st.lists(st.integers(1, 9000), min_size=1, max_size=6), st.sampled_from(list(STYLES)))
def test_reference_ops_match_cpu_ops_for_any_lengths(lengths, style):
    model, clips = (
        build_model(style=style, head="ForAudioFrameClassification"),
        make_clips(*lengths),
    )
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        expected = run_model(model, clips)
        patch.setattr(bucketed_attention, "_LAUNCH_COST_IN_SCORES", 0)
        model.set_ops(make_ops("reference"))
        assert_logits_close(run_model(model, clips), expected)


def test_reference_ops_save_no_large_scores_and_use_few_buckets(monkeypatch):
    monkeypatch.setattr(bucketed_attention, "_MAX_SAVED_SCORES", 100**2)
    model, shapes = build_model(ops="reference").train(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape), lambda _: None):
        run_model(model, make_clips(*[32080] * 3))
    assert shapes and not [shape for shape in shapes if len(shape) == 4 and min(shape[2:]) >= 100]
    lengths = np.random.default_rng(0).lognormal(5.2, 0.7, 256).clip(30, 1500).astype(int)
    assert len(bucketed_attention.group_by_length(lengths.tolist())) <= 5


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForAudioFrameClassification"])
@pytest.mark.parametrize("use_layer_mix", [True, False])
@pytest.mark.parametrize("stage", [Stage.FEATURES, Stage.STATES])
def test_precomputed_stages_produce_the_same_logits(stage, use_layer_mix, head):
    model = build_model(style="large", head=head, use_weighted_layer_sum=use_layer_mix)
    clips = make_clips(8000, 3000, 5000)
    clips[1] = clips[1]._replace(output_frames=slice(2, 6))
    assert_logits_close(run_model(model, model.precompute(clips, stage)), run_model(model, clips))


def test_utterance_head_pools_only_the_output_frames():
    model, (clip,) = build_model(use_weighted_layer_sum=False, normalize=False), make_clips(8000)
    states = model.network.base_model(clip.values[None])[0]
    expected = model.network.classifier(model.network.projector(states[:, 3:9].mean(1)))
    logits = run_model(model, [clip, clip._replace(output_frames=slice(3, 9)), clip])
    assert_logits_close(logits[1:2], expected)


@pytest.mark.parametrize("is_trainable", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_weight_cache_is_invalidated_when_parameters_change(dtype, is_trainable):
    model, clips = build_model(), make_clips(8000)
    model.network.requires_grad_(is_trainable)
    model.set_ops(make_ops("cpu", dtype))
    before = run_model(model, clips)
    model.network.load_state_dict({k: v * 1.5 for k, v in model.network.state_dict().items()})
    expected = run_transformers(model, clips)
    assert (before - expected).abs().max() > 0.05
    assert_logits_close(
        run_model(model, clips), expected, 1e-4 if dtype == torch.float32 else 0.005
    )
