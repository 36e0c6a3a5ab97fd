"""SpeechBrain, tuned: grouped by length, in the fastest precision, with a fused optimizer."""

import sys
import tempfile
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.common import TOOLS_DIRECTORY
from benchmarks.peers.dataset import LengthGroupedSampler
from benchmarks.peers.harness import PeerHarness

# The dataset is loaded first, so that transformers does not import the torchaudio mock below.
harness = PeerHarness()
sys.path.append(str(TOOLS_DIRECTORY / "speechbrain"))
# torchaudio's wheel requires a CUDA build of torch, and the audio is already decoded.
sys.modules["torchaudio"] = mock.MagicMock(__version__="2.9.0")

import speechbrain  # noqa: E402
from speechbrain.integrations.huggingface.wavlm import WavLM  # noqa: E402


class PeerBrain(speechbrain.Brain):
    def compute_forward(self, batch: dict[str, Tensor], stage: Any) -> Tensor:
        waveforms = batch["input_values"].to(self.device)  # [batch, samples]
        attention_mask = batch["attention_mask"].to(self.device)
        relative_lengths = attention_mask.sum(1) / attention_mask.shape[1]
        hidden_states = self.modules.encoder(waveforms, relative_lengths)
        pooled_states = self.modules.pool(hidden_states, relative_lengths)
        return self.modules.head(pooled_states.flatten(1))

    def compute_objectives(self, logits: Tensor, batch: dict[str, Tensor], stage: Any) -> Tensor:
        return torch.nn.functional.cross_entropy(logits, batch["labels"].to(self.device).flatten())

    def on_stage_start(self, *_: Any) -> None:
        harness.start_epoch()

    def on_stage_end(self, *_: Any) -> None:
        harness.end_epoch()


def main() -> None:
    config, dataset = harness.config, harness.dataset
    with tempfile.TemporaryDirectory() as save_directory:
        encoder = WavLM(
            config.model.encoder,
            save_directory,
            freeze_feature_extractor=True,
            apply_spec_augment=True,
        )
        modules = {
            "encoder": encoder,
            "pool": speechbrain.nnet.pooling.StatisticsPooling(return_std=False),
            "head": torch.nn.Linear(encoder.model.config.hidden_size, len(dataset.task.labels)),
        }
        run_options = {
            "device": str(harness.device),
            "precision": harness.precision,
            "noprogressbar": True,
        }
        create_optimizer = partial(torch.optim.AdamW, lr=1e-4, fused=True)
        brain = PeerBrain(modules, create_optimizer, {}, run_options)
        data_loader = torch.utils.data.DataLoader(
            dataset,
            config.train.batch_size,
            sampler=LengthGroupedSampler(dataset),
            collate_fn=dataset.collate_batch,
        )
        brain.fit(range(config.train.epochs), data_loader)
    harness.print_metrics()


if __name__ == "__main__":
    main()
