"""Training examples, each a deterministic function of (seed, step, index in the global batch).

Sampling an `ExampleSpec` reads no audio, so every worker computes every example's duration. Only
the worker that an example is assigned to loads its waveform.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import soxr

from raytrainer.config import Config
from raytrainer.data.audio.reader import AudioReader
from raytrainer.data.augment import Augmenter, Effect, compute_rms, sample_effects
from raytrainer.data.corpus import Clip, Corpus, Event
from raytrainer.seeding import Stream, create_rng

# (prepend a background clip, append a background clip)
_SPLICE_PATTERNS = ((True, False), (False, True), (True, True))


@dataclass(frozen=True)
class ExampleSpec:
    """The clips and augmentations that make up one training example."""

    clips: tuple[Clip, ...]  # concatenated in this order
    speed: float
    effects: tuple[Effect, ...]
    position: tuple[int, int]  # (step, index in the global batch)
    cache_index: int | None  # the clip's index in the corpus; None if cropped or augmented

    @property
    def seconds(self) -> float:
        """The duration after the speed change."""
        return sum(clip.duration for clip in self.clips) / self.speed

    @property
    def timeline(self) -> list[Event]:
        """The events after concatenation and the speed change."""
        events, offset = [], 0.0
        for clip in self.clips:
            events += [
                Event((offset + start) / self.speed, (offset + end) / self.speed, label)
                for start, end, label in clip.timeline
            ]
            offset += clip.duration
        return events


class TrainingDataset:
    """Samples and loads cropped, augmented examples from `corpus`."""

    def __init__(
        self, config: Config, corpus: Corpus, noise_corpus: Corpus | None, reader: AudioReader
    ) -> None:
        self._config, self._corpus, self._reader = config, corpus, reader
        self._augmenter = Augmenter(config.augment, noise_corpus, reader)

    def sample_spec(self, step: int, index_in_batch: int, clip_index: int) -> ExampleSpec:
        """Sample the crop and augmentations of clip `clip_index` at `index_in_batch` of `step`."""
        augment = self._config.augment
        rng = create_rng(self._config.seed, Stream.EXAMPLE, step, index_in_batch)
        clip = self._corpus[clip_index]
        speed = 1.0
        if augment.speed and rng.random() < augment.speed.probability:
            speed = rng.uniform(*augment.speed.factor)
        clips = [clip]
        if augment.splice and rng.random() < augment.splice.probability:
            clips = self._splice_with_background(clip, rng)
        clips = _sample_crop(clips, self._config.model.window_seconds * speed, rng)
        effects = sample_effects(augment, rng)
        is_unmodified = clips == [clip] and speed == 1 and not effects
        cache_index = clip_index if is_unmodified else None
        return ExampleSpec(tuple(clips), speed, effects, (step, index_in_batch), cache_index)

    def load_waveform(self, spec: ExampleSpec) -> np.ndarray:
        """Read, concatenate and augment the clips of `spec`. Returns [samples] float32."""
        waveforms = [self._reader.read(clip) for clip in spec.clips]
        if len(waveforms) > 1:
            # Equalize the levels, or the model could detect splice points from level changes.
            levels = [compute_rms(waveform) for waveform in waveforms]
            target_level = np.exp(np.mean([np.log(level) for level in levels]))
            waveforms = [
                waveform * np.float32(target_level / level)
                for waveform, level in zip(waveforms, levels, strict=True)
            ]
        waveform = np.concatenate(waveforms)
        if spec.speed != 1 and len(waveform) >= spec.speed:  # or no sample would remain
            sample_rate = self._reader.sample_rate
            waveform = soxr.resample(waveform, sample_rate * spec.speed, sample_rate)
        rng = create_rng(self._config.seed, Stream.AUGMENT, *spec.position)
        return self._augmenter.apply_effects(waveform, spec.effects, rng)

    def _splice_with_background(self, clip: Clip, rng: np.random.Generator) -> list[Clip]:
        """Return `clip` with background clips of the same speaker before it, after it, or both."""
        should_prepend, should_append = _SPLICE_PATTERNS[rng.integers(len(_SPLICE_PATTERNS))]
        candidates = self._background_indices_by_speaker.get(clip.speaker)
        clips = [clip]
        if candidates and should_prepend:
            clips.insert(0, self._corpus[candidates[rng.integers(len(candidates))]])
        if candidates and should_append:
            clips.append(self._corpus[candidates[rng.integers(len(candidates))]])
        return clips

    @cached_property
    def _background_indices_by_speaker(self) -> dict[str | None, list[int]]:
        indices: dict[str | None, list[int]] = {}
        labels = self._corpus.table["label"].to_pylist()
        speakers = self._corpus.table["speaker"].to_pylist()
        for index, (label, speaker) in enumerate(zip(labels, speakers, strict=True)):
            if label == self._config.data.background:
                indices.setdefault(speaker, []).append(index)
        return indices


def _sample_crop(clips: list[Clip], max_seconds: float, rng: np.random.Generator) -> list[Clip]:
    """Return a random window of at most `max_seconds` from the concatenation of `clips`."""
    max_start = sum(clip.duration for clip in clips) - max_seconds
    if max_start <= 0:
        return clips
    # Sample from a wider range and clamp, so that the two ends are covered as often as the middle.
    window_start = rng.uniform(-max_seconds / 2, max_start + max_seconds / 2)
    window_start = float(np.clip(window_start, 0, max_start))
    cropped_clips = []
    for clip in clips:
        start, end = max(window_start, 0), min(window_start + max_seconds, clip.duration)
        if end > start:
            cropped_clips.append(clip.crop(start, end - start))
        window_start -= clip.duration  # now relative to the next clip
    return cropped_clips
