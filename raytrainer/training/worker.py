"""One worker's job: load the model, train it, evaluate the best checkpoint and export it."""

import contextlib
import logging
import math
import shutil
import tempfile
from collections.abc import Iterator

import numpy as np
import psutil

from raytrainer.data.audio.reader import AudioReader
from raytrainer.errors import Interrupted, NonFiniteError, RaytrainerError
from raytrainer.export.model_card import format_model_card
from raytrainer.export.transformers_directory import export_model
from raytrainer.inference import prediction_io
from raytrainer.inference.predictor import create_task
from raytrainer.models.batch import Stage
from raytrainer.models.feature_cache import FeatureCache, NullFeatureCache
from raytrainer.models.kernel_selection import SelfTestSpec, choose_kernels
from raytrainer.ops import create_ops
from raytrainer.ops.precision import DTYPES, resolve_precision
from raytrainer.records import RunResult
from raytrainer.runs.checkpoints import WEIGHTS_FILE, Checkpoint, CheckpointStore
from raytrainer.runs.resume import find_best_checkpoint, load_model
from raytrainer.runs.state import TrainingState
from raytrainer.storage import run_files
from raytrainer.tasks.caveats import find_split_caveats
from raytrainer.tasks.statistics import compute_scores_with_intervals
from raytrainer.training.access_check import check_worker_access
from raytrainer.training.data_loader import DataLoader
from raytrainer.training.evaluation import Evaluator
from raytrainer.training.head_init import init_head_from_probe
from raytrainer.training.job import FusedKernelError, Job, create_sampler, is_lost_peer
from raytrainer.training.loop import TrainingLoop
from raytrainer.training.runtime import Runtime
from raytrainer.training.train_step import GradientAccumulator

log = logging.getLogger(__name__)

# A node's feature caches may take this fraction of its memory or free disk, whichever is less.
_FEATURE_CACHE_FRACTION = 0.25


def run_job(job: Job, runtime: Runtime) -> RunResult | None:
    """Run `job` on this rank. Rank 0 returns the result, unless it was asked to stop first."""
    check_worker_access(job, needs_write_access=runtime.rank == 0)
    worker = Worker(job, runtime)
    uses_fused_kernels = worker.model.ops.name == "fused"
    try:
        with worker.model.ops.manage_threads(), worker.open_feature_cache() as cache:
            state = worker.train(cache)
            return worker.evaluate_and_export(state, cache) if state else None
    except Interrupted:  # while fitting the head, so the checkpoint of step 0 is current
        return None
    except Exception as error:
        is_expected_error = isinstance(error, RaytrainerError) and not isinstance(
            error, NonFiniteError
        )
        if not uses_fused_kernels or is_expected_error or is_lost_peer(error):
            raise
        first_line = str(error).strip().partition("\n")[0].rstrip(".")[:300]
        message = f"Worker {runtime.rank} raised {type(error).__name__}: {first_line}."
        raise FusedKernelError(message) from error


class Worker:
    """Every rank constructs one and calls the same methods, since they contain collectives."""

    def __init__(self, job: Job, runtime: Runtime) -> None:
        self._job, self._runtime = job, runtime
        config = job.config
        self._store = CheckpointStore(job.run_path, runtime.share_per_node)
        self._start_checkpoint = self._store.read_checkpoint(job.checkpoint)
        self.model = load_model(self._store, self._start_checkpoint)
        precision = resolve_precision(config.train.precision, runtime.device, config.model.kernels)
        self._precision = runtime.all_gather(precision)[0]
        ops = create_ops(runtime.device, DTYPES[self._precision], self._should_use_fused_kernels())
        self.model.freeze(config.model.freeze)
        self.model.set_ops(ops, config.model.gradient_checkpointing)
        self._task = create_task(self.model)
        self._reader = AudioReader(self.model.frame_spec.sample_rate, retry_on_outage=True)

    def _should_use_fused_kernels(self) -> bool:
        """Return whether every rank selects the fused kernels. This is a collective."""
        settings, runtime = self._job.config.model, self._runtime
        spec = SelfTestSpec(
            self._start_checkpoint.model["config"],
            str(runtime.device),
            self._precision,
            settings.freeze,
            settings.gradient_checkpointing,
        )
        choices = runtime.all_gather(choose_kernels(settings.kernels, spec, runtime.send_heartbeat))
        choice = min(choices, key=lambda choice: (choice.kernels == "fused", choice.speedup or 0))
        if runtime.rank == 0 and (runtime.device.type == "cuda" or settings.kernels != "auto"):
            log.info("Using the %s kernels: %s.", choice.kernels, choice.reason)
        if choice.kernels == "fused":
            runtime.report_fused_kernels()
        return choice.kernels == "fused"

    @contextlib.contextmanager
    def open_feature_cache(self) -> Iterator[NullFeatureCache]:
        """Open one cache file per node. It is unlinked once open, so that a kill frees it."""
        freeze, corpora = self._job.config.model.freeze, self._job.splits.corpora
        # On a GPU, running the feature encoder is faster than uploading cached features.
        if freeze == "none" or (self.model.ops.is_launch_bound and freeze != "encoder"):
            yield NullFeatureCache()
            return
        free_disk_bytes = shutil.disk_usage(tempfile.gettempdir()).free
        available_bytes = min(psutil.virtual_memory().total, free_disk_bytes)
        max_bytes = int(available_bytes * _FEATURE_CACHE_FRACTION) // self._job.max_concurrent_runs
        durations = np.concatenate([corpora[name].durations for name in ("train", "valid")])
        stage = Stage.STATES if freeze == "encoder" else Stage.FEATURES
        with contextlib.ExitStack() as stack:
            with self._runtime.share_per_node(_create_temporary_file) as path:
                file = stack.enter_context(open(path, "r+b"))
            yield FeatureCache(file, self.model, durations, max_bytes, stage)

    def train(self, cache: NullFeatureCache) -> TrainingState | None:
        """Return the final state, or None if the driver asked to stop first."""
        job, runtime, checkpoint = self._job, self._runtime, self._start_checkpoint
        sampler, total_steps = create_sampler(job.config, job.splits)
        steps_per_epoch = sampler.steps_per_epoch
        if runtime.rank == 0:
            log.info(
                "Training up to step %d, epoch %d, on %s (%s, %s).",
                total_steps,
                math.ceil(total_steps / steps_per_epoch),
                "1 worker" if runtime.world_size == 1 else f"{runtime.world_size} workers",
                runtime.device.type,
                self._precision,
            )
        loop = TrainingLoop(job, runtime, self.model, checkpoint, steps_per_epoch, total_steps)
        loader = DataLoader(job, sampler, self.model, self._task, self._reader, cache, runtime)
        accumulator = GradientAccumulator(job.config, self.model, runtime)
        settings = job.config.train
        if checkpoint.state.get("head_is_new") and settings.fit_head and settings.head_lr:
            with loop.count_as_training_time():  # since it fills the feature cache
                init_head_from_probe(self.model, loader, min(steps_per_epoch, total_steps), runtime)
        return loop.run(loader, accumulator, self._create_evaluator(cache).validate)

    def evaluate_and_export(
        self, state: TrainingState, cache: NullFeatureCache
    ) -> RunResult | None:
        """Calibrate and evaluate the best checkpoint. Rank 0 exports it, and returns the result."""
        job, runtime = self._job, self._runtime
        # Rank 0 gets here only once its last checkpoint is committed, and the others wait for it.
        best_name = find_best_checkpoint(self._store, state) if runtime.rank == 0 else ""
        best = self._store.read_checkpoint(runtime.all_gather(best_name)[0])
        weights = self._store.load_tensors(best, WEIGHTS_FILE)
        self.model.network.load_state_dict(weights, strict=False)
        del weights
        result = self._build_result(state, best)
        evaluator = self._create_evaluator(cache)
        if job.config.train.calibrate:
            result["temperature"], result["valid"] = evaluator.calibrate_and_validate()
        else:
            result["valid"] = evaluator.validate()
        predictions = evaluator.predict_test_split()
        if runtime.rank > 0:
            return None
        if predictions:
            result["test"] = compute_scores_with_intervals(predictions, self._task.labels)
        export_model(
            self.model,
            self._task,
            model_card=format_model_card(job.config, self.model, self._task, result),
            probe_clip=job.splits.corpora["valid"][0],
            reader=self._reader,
            run_path=job.run_path,
            launch=job.launch,
            send_heartbeat=runtime.send_heartbeat,
        )
        if predictions:
            prediction_io.save_run_predictions(predictions, job.run_path)
        return result

    def _create_evaluator(self, cache: NullFeatureCache) -> Evaluator:
        return Evaluator(self._job, self._runtime, self.model, self._task, self._reader, cache)

    def _build_result(self, state: TrainingState, best: Checkpoint) -> RunResult:
        job, network = self._job, self.model.network
        has_layer_mix = self.model.config.use_weighted_layer_sum
        result: RunResult = {
            "name": job.config.name,
            "task": self._task.name,
            "steps": state.step,
            "epochs": state.history[-1]["epoch"],
            "best_epoch": len(best.state["history"]),
            "best_checkpoint": f"{run_files.CHECKPOINTS}/{best.name}",
            "skipped_steps": state.skipped_steps,
            "restarts": job.restart_count,
            "workers": self._runtime.world_size,
            "precision": self._precision,
            "warnings": job.warnings,
            "caveats": find_split_caveats(job.splits.corpora),
            "layer_mix": network.layer_weights.softmax(0).tolist() if has_layer_mix else None,
        }
        if job.config.data.fold:
            result["fold"] = job.config.data.fold
        return result


@contextlib.contextmanager
def _create_temporary_file() -> Iterator[str]:
    with tempfile.NamedTemporaryFile(prefix="raytrainer-features-") as file:
        yield file.name
