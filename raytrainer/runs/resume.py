"""Selects and loads checkpoints: a new run's step 0, the newest intact one, and the best one."""

import logging

from raytrainer.errors import StorageError
from raytrainer.models.builder import restore_classifier, serialize_configs
from raytrainer.models.packed_model import PackedModel
from raytrainer.models.pretrained import PretrainedModel
from raytrainer.runs.checkpoints import (
    FROZEN_FILE,
    WEIGHTS_FILE,
    Checkpoint,
    CheckpointStore,
    CorruptCheckpointError,
    format_checkpoint_name,
    format_launch_name,
)
from raytrainer.runs.record_io import write_history
from raytrainer.runs.safetensors_buffer import SafetensorsBuffer
from raytrainer.runs.state import TrainingState
from raytrainer.storage import StoragePath, run_files

log = logging.getLogger(__name__)


def commit_initial_checkpoint(run_path: StoragePath, model: PackedModel, launch: int) -> None:
    """Commit `model` as step 0, so that workers and later launches never need its source."""
    store, name = CheckpointStore(run_path), format_checkpoint_name(launch, 0)
    files = {}
    for file, directory, is_trainable in (
        (FROZEN_FILE, format_launch_name(launch), False),
        (WEIGHTS_FILE, name, True),
    ):
        tensors = {
            key: parameter
            for key, parameter in model.network.named_parameters()
            if parameter.requires_grad == is_trainable
        }
        data = SafetensorsBuffer().copy_from(tensors).data
        files[file] = store.write_file(f"{directory}/{file}", data)
    config, preprocessor = serialize_configs(model)
    model_configs = {"config": config, "preprocessor": preprocessor}
    state = TrainingState(head_is_new=model.head_is_new).to_json()
    store.commit(Checkpoint(name, model_configs, state, files, needs=[]), launch)


def recover_latest_checkpoint(run_path: StoragePath, launch: int) -> Checkpoint:
    """Return the newest resumable checkpoint that verifies, and roll the run back to it."""
    store = CheckpointStore(run_path)
    for name in store.list_names():
        try:
            checkpoint = store.read_checkpoint(name)
            if not checkpoint.is_resumable:
                continue
            store.verify(checkpoint)
        except CorruptCheckpointError as error:
            log.warning("Skipping the corrupt checkpoint %s: %s.", name, error)
            continue
        run_path.remove_partial_writes()
        store.prune(checkpoint, launch)
        if checkpoint.state["history"] or (run_path / run_files.METRICS).stat():
            write_history(run_path, checkpoint.state["history"])
        return checkpoint
    raise StorageError(
        f"No checkpoint in {store.directory} verifies, so this run cannot resume. "
        "Nothing was deleted. Restore a checkpoint, or set a new `name` to start again."
    )


def find_best_checkpoint(store: CheckpointStore, state: TrainingState) -> str:
    """Return the best checkpoint's name. If its weights are corrupt, the next best or newest."""
    best_names = [entry["checkpoint"] for entry in state.best]
    for name in dict.fromkeys([*best_names, *store.list_names()]):
        try:
            store.verify(store.read_checkpoint(name), WEIGHTS_FILE)
            return name
        except CorruptCheckpointError as error:
            log.warning("The best checkpoint is corrupt (%s). Using the next one.", error)
    raise StorageError(f"No checkpoint in {store.directory} verifies.")


def load_model(store: CheckpointStore, checkpoint: Checkpoint) -> PackedModel:
    """Build the model that `checkpoint` holds, on the CPU."""
    frozen_weights = store.load_tensors(checkpoint, FROZEN_FILE)
    weights = frozen_weights | store.load_tensors(checkpoint, WEIGHTS_FILE)
    return restore_classifier(PretrainedModel(checkpoint.name, **checkpoint.model, weights=weights))
