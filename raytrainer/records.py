"""The types of the JSON records in a run directory. Their keys are stored, so they never change.

`NotRequired` marks keys that earlier formats lack, or that only some runs have.
"""

from typing import Any, NotRequired, TypedDict

type Scores = dict[str, Any]
"""One split's metrics by name, with its per-class scores and intervals. The task sets the keys."""


class EpochRecord(TypedDict):
    """One line of `metrics.jsonl`."""

    fold: NotRequired[int]
    epoch: int
    step: int
    train_loss: float | None  # None if every step of the epoch was skipped
    lr: float
    head_lr: float
    skipped_steps: int
    audio_seconds_per_second: float
    train_seconds: float
    data_wait_seconds: float
    checkpoint_pause_seconds: float
    peak_memory_bytes: int
    workers: int
    kernels: NotRequired[str]
    restarts: int
    resumed_at: NotRequired[list[int]]  # the steps from which a launch resumed
    losses: NotRequired[list[list[float]]]  # [step, mean loss since the previous point]
    valid: Scores  # scalar metrics only


class RunResult(TypedDict):
    """`result.json`, of one run or of a cross-validation."""

    name: str
    task: str
    steps: int
    restarts: int
    workers: int
    warnings: list[str]
    caveats: NotRequired[list[str]]  # why the scores may not hold for new speakers
    valid: NotRequired[Scores]  # of a cross-validation: the folds' mean scalar metrics
    test: NotRequired[Scores]
    # One run:
    fold: NotRequired[int]
    epochs: NotRequired[int]
    best_epoch: NotRequired[int]
    best_checkpoint: NotRequired[str]
    skipped_steps: NotRequired[int]
    precision: NotRequired[str]
    temperature: NotRequired[float]  # divides the best checkpoint's logits in the exported model
    layer_mix: NotRequired[list[float] | None]
    # A cross-validation:
    mean: NotRequired[dict[str, float]]
    std: NotRequired[dict[str, float]]
    best_fold: NotRequired[str]
    folds: NotRequired[list["RunResult"]]


class RunLength(TypedDict):
    steps: int
    epochs: int
    max_steps: int | None


class SplitFingerprint(TypedDict):
    clips: int
    fingerprint: str


class RunIdentity(TypedDict):
    """What a config must match to resume a run."""

    defaults: NotRequired[int]  # the version of the config defaults that the run started with
    settings: dict[str, Any]  # by dotted key
    encoder_path: str
    length: RunLength
    labels: list[str]
    data: dict[str, SplitFingerprint]  # by split name


class RunMetadata(RunIdentity):
    """`run.json`."""

    format: int
    id: NotRequired[str]  # identifies the run in experiment trackers


class LaunchRecord(TypedDict, total=False):
    """A file in `launches/`: the driver that holds, or held, the lease."""

    host: str
    driver: str  # unique to the driver process
    machine: str  # identifies the namespace of `pid`
    pid: int
    restarts: int
    beat: int  # counts heartbeats
    released: bool


class CheckpointFile(TypedDict):
    """An entry of `files` in `checkpoint.json`."""

    path: str  # relative to `checkpoints/`
    size: int
    xxh3: str


class RankedCheckpoint(TypedDict):
    """An entry of `state.best` in `checkpoint.json`."""

    checkpoint: str
    epoch: int
    valid: Scores
