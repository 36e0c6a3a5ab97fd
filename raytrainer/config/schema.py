"""Every config key with its type and default. Attribute docstrings become docs/config.md."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from raytrainer.config.reading import ReadingConfig
from raytrainer.config.section import Section
from raytrainer.config.types import (
    CaseInsensitive,
    DataSources,
    DropProbability,
    Fraction,
    Kernels,
    PathString,
    Precision,
    Range,
    WorkerCount,
    WorkerRange,
)
from raytrainer.metric_specs import MetricName


class DataConfig(ReadingConfig):
    train: DataSources
    """A manifest, a directory, a glob or an `s3://` URI, or a list of them."""
    valid: DataSources | None = None
    """The validation data. Default: held out from `train`, by speaker if speakers are known."""
    test: DataSources | None = None
    """The test data. It is evaluated once, with the best checkpoint."""
    split: tuple[PositiveFloat, PositiveFloat, NonNegativeFloat] = (90, 10, 0)
    """The train, valid and test proportions, for the splits that are held out from `train`."""
    split_seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The seed of held-out splits. They do not depend on `seed`, so seeds can be compared."""
    allow_overlap: bool = False
    """Keep training clips whose audio also occurs in the validation or test split."""
    folds: Annotated[int, Field(ge=2, le=1000)] | None = None
    """Pool all splits, and cross-validate over this many speaker-disjoint folds."""
    fold_column: str | None = None
    """Cross-validate with one fold per value of this column, instead of `folds`."""
    fold: PositiveInt | None = None
    """Run only this fold, counting from 1."""

    @property
    def has_folds(self) -> bool:
        return bool(self.folds or self.fold_column)

    @model_validator(mode="after")
    def _check_fold_settings(self) -> Self:
        if self.folds and self.fold_column:
            raise ValueError("set data.folds or data.fold_column, not both")
        if self.fold and not self.has_folds:
            raise ValueError("data.fold needs data.folds or data.fold_column")
        return self


class ModelConfig(Section):
    encoder: PathString = "microsoft/wavlm-base-plus"
    """A Hub id, a transformers directory, a run directory or a SpeechBrain directory."""
    layers: PositiveInt | None = None
    """Keep only the first N transformer layers. Default: all."""
    freeze: CaseInsensitive[Literal["conv", "encoder", "none"] | NonNegativeInt] = "conv"
    """The weights to freeze. `conv` is the feature encoder; N is everything through layer N."""
    layer_mix: bool = True
    """Feed the head a learned weighted sum of all layers, instead of the last layer."""
    layerdrop: DropProbability | None = None
    """The probability that a step skips a layer. Default: from the encoder's config."""
    layerdrop_sync: bool = True
    """All workers skip the same layers. If false, each worker samples independently."""
    dropout: DropProbability | None = None
    """Overrides every dropout probability in the encoder. Default: from the encoder's config."""
    time_mask: Fraction | None = None
    """The fraction of frames masked in training. Default: from the encoder's config."""
    gradient_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    kernels: CaseInsensitive[Kernels] = "auto"
    """`auto` selects `fused` on GPUs where it passes a self-test and is faster."""
    window_seconds: Annotated[float, Field(ge=1, le=300)] = 30
    """Longer clips are cropped in training, and evaluated in overlapping windows."""
    min_segment_seconds: NonNegativeFloat = 0.3
    """With `task: frame`, the minimum duration of a predicted segment."""


class NewBobConfig(Section):
    threshold: NonNegativeFloat = 0.0025
    """Decay the learning rates if an epoch reduces validation error by less than this fraction."""
    factor: Annotated[float, Field(gt=0, le=1)] = 0.9
    """The decay factor of the encoder's learning rate."""
    head_factor: Annotated[float, Field(gt=0, le=1)] = 0.8
    """The decay factor of the head's learning rate."""


class TrainConfig(Section):
    epochs: PositiveInt = 10
    """Passes over the training clips."""
    max_steps: PositiveInt | None = None
    """The number of optimizer steps, instead of `epochs`."""
    batch_size: PositiveInt = 8
    """Clips per optimizer step, summed over all workers."""
    max_batch_seconds: PositiveFloat = 60
    """Audio per forward pass on one worker. A larger batch uses gradient accumulation."""
    lr: NonNegativeFloat = 1e-4
    """The encoder's peak learning rate."""
    head_lr: NonNegativeFloat = 1e-3
    """The head's peak learning rate."""
    fit_head: bool = True
    """Initialize a new head with a linear probe of the encoder, on up to 2,048 clips."""
    calibrate: bool = True
    """Fit a softmax temperature on the validation clips, and fold it into the exported head."""
    schedule: CaseInsensitive[Literal["linear", "cosine", "constant", "newbob"]] = "linear"
    """The learning rate schedule after warm-up."""
    warmup: Fraction = 0.1
    """The fraction of all steps over which the learning rates rise from zero."""
    newbob: NewBobConfig = NewBobConfig.model_construct()
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay, applied to weight matrices."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Gradients are clipped to this norm; 0 disables clipping."""
    precision: CaseInsensitive[Precision] = "auto"
    """`auto` is bf16 if the hardware supports it, else fp16 on a GPU and fp32 on a CPU."""
    patience: PositiveInt | None = None
    """Stop after this many epochs without a better validation score."""
    class_weights: CaseInsensitive[Literal["balanced"] | dict[str, PositiveFloat] | None] = None
    """Loss weights by class name (1 if omitted), or `balanced` for inverse class frequency."""


class NoiseConfig(Section):
    probability: Fraction = 0.5
    """The probability of adding noise to a clip."""
    snr_db: Range[float] = (10, 20)
    """The signal-to-noise ratio, in dB."""
    folder: PathString | None = None
    """A directory of noise recordings. Default: white noise."""


class DropFreqConfig(Section):
    probability: Fraction = 0.5
    """The probability of removing frequency bands from a clip."""
    count: Range[NonNegativeInt] = (2, 4)
    """Bands per clip."""
    width: Fraction = 0.05
    """The width of a band, as a fraction of the frequency range."""


class DropChunkConfig(Section):
    probability: Fraction = 0.5
    """The probability of zeroing chunks of a clip. At most half of the clip is zeroed."""
    count: Range[NonNegativeInt] = (1, 2)
    """Chunks per clip."""
    seconds: Range[NonNegativeFloat] = (0.1, 1.0)
    """The duration of a chunk."""


class SpeedConfig(Section):
    probability: Fraction = 0.5
    """The probability of changing a clip's speed. Event times are scaled to match."""
    factor: Range[Annotated[float, Field(ge=0.5, le=2)]] = (0.9, 1.1)
    """The speed factor. Above 1 is faster."""


class SpliceConfig(Section):
    probability: Fraction = 0.75
    """The probability of concatenating a clip with background clips of the same speaker."""


class AugmentConfig(Section):
    noise: NoiseConfig | None = None
    drop_freq: DropFreqConfig | None = None
    drop_chunk: DropChunkConfig | None = None
    speed: SpeedConfig | None = None
    splice: SpliceConfig | None = None


class ScalingConfig(Section):
    workers: CaseInsensitive[Literal["auto"] | WorkerCount | WorkerRange] = "auto"
    """A count, or `[min, max]` for elastic training. `auto` is one per GPU, else one per node."""
    device: CaseInsensitive[Literal["auto", "cpu", "cuda"]] = "auto"
    """`auto` uses GPUs if the cluster has any."""
    max_failures: NonNegativeInt = 3
    """Maximum consecutive restarts after a worker dies or hangs. A new checkpoint resets it."""
    wait_seconds: Annotated[float, Field(ge=1)] | None = None
    """The timeout for worker resources. Default: 60, or 1200 if the cluster autoscales."""
    stall_seconds: Annotated[float, Field(ge=1)] = 180
    """Hang timeout: this long without progress, or 5 times the longest pause, if that is more."""

    def get_worker_range(self, auto_worker_count: int = 1) -> tuple[int, int]:
        """Return the minimum and maximum worker count. `auto` resolves to `auto_worker_count`."""
        workers = auto_worker_count if self.workers == "auto" else self.workers
        return workers if isinstance(workers, tuple) else (workers, workers)


class CheckpointConfig(Section):
    every_minutes: Annotated[float, Field(ge=0.01)] = 10
    """The time between checkpoints. An epoch's end saves too, once no save is in progress."""
    every_steps: PositiveInt | None = None
    """The steps between checkpoints, instead of `every_minutes`. Training waits for each."""
    keep: PositiveInt = 1
    """How many of the best checkpoints to keep, in addition to those needed to resume."""
    metric: CaseInsensitive[MetricName | None] = None
    """The validation metric that ranks checkpoints. Default: `uar`; `eder` with `task: frame`."""


class TrackingConfig(Section):
    tensorboard: bool = True
    """Write TensorBoard events to `tensorboard/` in the run directory."""
    mlflow: str | None = None
    """The MLflow experiment to log to, on the server at `MLFLOW_TRACKING_URI`."""
    wandb: str | None = None
    """The Weights & Biases project to log to."""


class Config(Section):
    """A run's config. Only `data.train` is required."""

    name: Annotated[str, Field(min_length=1, max_length=200)] = "run"
    """The run's name. The same name and storage resume a run. Default: the config file's stem."""
    storage: PathString = "runs"
    """The parent of run directories: a local directory or `s3://bucket/prefix`."""
    task: CaseInsensitive[Literal["utterance", "frame"]] = "utterance"
    """`utterance` predicts one label per clip; `frame` predicts one label per frame."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The seed of all random number generators."""
    data: DataConfig
    model: ModelConfig = ModelConfig.model_construct()
    train: TrainConfig = TrainConfig.model_construct()
    augment: AugmentConfig = AugmentConfig.model_construct()
    scaling: ScalingConfig = ScalingConfig.model_construct()
    checkpoint: CheckpointConfig = CheckpointConfig.model_construct()
    tracking: TrackingConfig = TrackingConfig.model_construct()

    @field_validator("name")
    @classmethod
    def _check_directory_name(cls, name: str) -> str:
        if name in (".", "..") or set(name) & set("/\\\0"):
            raise ValueError("should be a directory name, without slashes")
        return name

    @model_validator(mode="after")
    def _check_cross_section_constraints(self) -> Self:
        frame_only_settings = {
            "augment.splice": self.augment.splice,
            "checkpoint.metric: eder": self.checkpoint.metric == "eder",
        }
        for setting, is_set in frame_only_settings.items():
            if is_set and self.task != "frame":
                raise ValueError(f"{setting} needs `task: frame`")
        if self.augment.splice and self.data.has_folds:
            raise ValueError(
                "augment.splice cannot be combined with cross-validation: "
                "its clips have no reference segments to test on"
            )
        return self

    def with_values(self, values: dict[str, Any]) -> Self:
        """Return a copy with `values`, by dotted key, replaced. They are not validated."""
        config = self
        for key, value in values.items():
            config = _replace_nested(config, key.split("."), value)
        return config


def _replace_nested[S: Section](section: S, key_path: list[str], value: Any) -> S:
    key, *remaining_keys = key_path
    if remaining_keys:
        value = _replace_nested(getattr(section, key), remaining_keys, value)
    return section.model_copy(update={key: value})
