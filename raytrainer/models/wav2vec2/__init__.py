"""wav2vec2, HuBERT and WavLM, which differ only in their config and in WavLM's position bias."""

from raytrainer.models.wav2vec2.encoder import Wav2Vec2Encoder

__all__ = ["Wav2Vec2Encoder"]
