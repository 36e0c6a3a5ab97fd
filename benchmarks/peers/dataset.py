"""The peers' training data. It is decoded in advance, so their timings exclude decoding."""

from collections.abc import Iterator

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.trainer_pt_utils import get_length_grouped_indices

from raytrainer.config import Config
from raytrainer.data.audio.reader import AudioReader
from raytrainer.data.splits.loading import load_splits
from raytrainer.models.wav2vec2.feature_encoder import get_frame_spec
from raytrainer.tasks import TASKS

SAMPLE_RATE = 16000
IGNORE_INDEX = -100  # the default of `torch.nn.functional.cross_entropy`
# How many batches are sorted by length together: transformers' maximum, used on a large corpus.
MEGA_BATCH_MULTIPLIER = 50

type Example = tuple[np.ndarray, np.ndarray]
"""A preprocessed waveform [samples], and its class indices [outputs]."""


class InMemoryDataset(torch.utils.data.Dataset[Example]):
    """The training split of `config`."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._preprocessor = transformers.AutoFeatureExtractor.from_pretrained(
            config.model.encoder, return_attention_mask=True
        )
        task_class = TASKS[config.task]
        background_label = config.data.background if task_class.has_events else None
        splits = load_splits(config, background_label, None)
        encoder_config = transformers.AutoConfig.from_pretrained(config.model.encoder)
        frame_spec = get_frame_spec(encoder_config, SAMPLE_RATE)
        # transformers raises an error for a batch that is shorter than one time mask.
        self._min_sample_count = frame_spec.count_samples(encoder_config.mask_time_length)
        self.task = task_class(splits.labels, frame_spec, min_segment_seconds=0)
        self._examples: list[Example] = []
        reader = AudioReader()
        for clip in splits.corpora["train"]:
            inputs = self._preprocessor(reader.read(clip), sampling_rate=SAMPLE_RATE)
            waveform = inputs["input_values"][0]
            targets = self.task.make_targets(clip.timeline, frame_spec.count_frames(len(waveform)))
            self._examples.append((waveform, targets))
        self.sample_counts = [len(waveform) for waveform, _ in self._examples]
        self.audio_seconds = sum(self.sample_counts) / SAMPLE_RATE

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Example:
        return self._examples[index]

    def collate_batch(self, examples: list[Example]) -> dict[str, Tensor]:
        """Augment and pad `examples`.

        Returns `input_values` and `attention_mask` [batch, samples], and `labels` [batch, outputs].
        """
        waveforms = [waveform for waveform, _ in examples]
        if self.config.augment.noise:
            waveforms = [add_noise(waveform) for waveform in waveforms]
        batch = self._preprocessor.pad(
            {"input_values": waveforms},
            padding="max_length",
            max_length=max(self._min_sample_count, *map(len, waveforms)),
            return_tensors="pt",
        )
        labels = torch.nn.utils.rnn.pad_sequence(
            [torch.from_numpy(targets) for _, targets in examples],
            batch_first=True,
            padding_value=IGNORE_INDEX,
        )
        return {**batch, "labels": labels}


class LengthGroupedSampler(torch.utils.data.Sampler[int]):
    """transformers' grouping by length, with the mega-batch size of a large corpus."""

    def __init__(self, dataset: InMemoryDataset) -> None:
        self._sample_counts = dataset.sample_counts
        self._batch_size = dataset.config.train.batch_size
        self.generator = torch.Generator().manual_seed(0)

    def __len__(self) -> int:
        return len(self._sample_counts)

    def __iter__(self) -> Iterator[int]:
        indices = get_length_grouped_indices(
            self._sample_counts, self._batch_size, MEGA_BATCH_MULTIPLIER, self.generator
        )
        return iter(indices)


def add_noise(waveform: np.ndarray) -> np.ndarray:
    """Return `waveform` plus white noise at a signal-to-noise ratio of 10 to 20 dB."""
    rng = np.random.default_rng()
    snr_db = rng.uniform(10, 20)
    noise_std = waveform.std() * 10 ** (-snr_db / 20)
    return waveform + rng.standard_normal(len(waveform), np.float32) * noise_std
