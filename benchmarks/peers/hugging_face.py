"""Hugging Face Trainer, tuned: grouped by length, in the fastest precision, without checkpoints."""

import os
import tempfile
from typing import Any

import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from benchmarks.peers.dataset import LengthGroupedSampler
from benchmarks.peers.harness import PeerHarness


class EpochTimer(transformers.TrainerCallback):
    def __init__(self, harness: PeerHarness) -> None:
        self._harness = harness

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._harness.start_epoch()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._harness.end_epoch()


class PeerTrainer(transformers.Trainer):
    def __init__(self, harness: PeerHarness, arguments: transformers.TrainingArguments) -> None:
        dataset = harness.dataset
        self._is_encoder_frozen = harness.config.model.freeze == "encoder"
        model = getattr(transformers, dataset.task.auto_class).from_pretrained(
            harness.config.model.encoder,
            num_labels=len(dataset.task.labels),
            use_weighted_layer_sum=self._is_encoder_frozen,
        )
        model.freeze_feature_encoder()
        if self._is_encoder_frozen:
            model.freeze_base_model()
        super().__init__(
            model, arguments, dataset.collate_batch, dataset, callbacks=[EpochTimer(harness)]
        )

    def _get_train_sampler(self, *_: Any) -> LengthGroupedSampler:
        return LengthGroupedSampler(self.train_dataset)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Tensor], **_: Any) -> Tensor:
        model.train(not self._is_encoder_frozen)
        labels = inputs.pop("labels")
        return F.cross_entropy(model(**inputs).logits.flatten(0, -2), labels.flatten())


def main() -> None:
    harness = PeerHarness()
    use_gpu = harness.device.type == "cuda"
    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = transformers.TrainingArguments(
            output_directory,
            per_device_train_batch_size=harness.config.train.batch_size // world_size,
            num_train_epochs=harness.config.train.epochs,
            use_cpu=not use_gpu,
            bf16=harness.precision == "bf16",
            fp16=harness.precision == "fp16",
            dataloader_num_workers=4 if use_gpu else 0,
            dataloader_persistent_workers=use_gpu,
            remove_unused_columns=False,
            ddp_backend="gloo" if world_size > 1 and not use_gpu else None,
            ddp_find_unused_parameters=True,  # LayerDrop leaves parameters unused
            logging_nan_inf_filter=False,  # the filter synchronizes with the GPU in every step
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = PeerTrainer(harness, arguments)
        assert trainer.accelerator.num_processes == world_size
        trainer.train()
    harness.print_metrics()


if __name__ == "__main__":
    main()
