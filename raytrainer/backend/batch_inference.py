"""Batch inference with Ray Data. Predictions return in order to the driver, the only writer."""

import contextlib
import logging
import pickle
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import ray
import ray.data
import torch

from raytrainer.backend import ray_compat
from raytrainer.backend.aws import apply_aws_environment, get_aws_environment, has_s3_audio
from raytrainer.backend.cluster import connect_to_ray
from raytrainer.backend.error_classification import raise_if_module_missing
from raytrainer.backend.gpu_check import require_usable_gpu
from raytrainer.backend.resources import ResourceAllocator
from raytrainer.config import ScalingConfig
from raytrainer.errors import InputError, RaytrainerError
from raytrainer.inference.predictor import PredictionRow, Predictor
from raytrainer.inference.sharding import InferenceJob, shard_rows
from raytrainer.observer import Observer

_SHARDS_PER_WORKER = 8  # small shards keep one straggler from delaying the job


class _PredictorActor:
    """Maps a shard of manifest rows to a table with one response, pickled to keep it compact."""

    def __init__(self, job_refs: list[Any], thread_count: int, use_gpu: bool) -> None:
        """`job_refs` holds one `ObjectRef`. The list keeps Ray from resolving it in advance."""
        job, aws_environment = ray.get(job_refs[0])
        apply_aws_environment(aws_environment)
        torch.set_num_threads(thread_count)
        self._device = torch.device("cuda" if use_gpu else "cpu")
        self._predictor = Predictor(job.pretrained, job.precision, self._device.type, job.kernels)
        self._has_references = job.has_references
        self._background = job.background

    def __call__(self, shard: pa.Table) -> pa.Table:
        try:
            if self._device.type == "cuda":  # not in `__init__`, where Ray would wrap the error
                require_usable_gpu(self._device, "omit --workers")
            predictions = self._predictor.predict_with_error_rows(
                shard, self._has_references, self._background
            )
            response = {"predictions": predictions, "row_count": len(shard)}
        except InputError as error:
            response = {"input_error": str(error)}
        return pa.table({"response": [pickle.dumps(response)]})


def predict_on_ray(job: InferenceJob, observer: Observer) -> Iterator[PredictionRow]:
    """Yield the predictions of `job`, in order, from `job.worker_count` Ray Data actors."""
    scaling = ScalingConfig.parse_values({"workers": job.worker_count})
    with connect_to_ray(job.worker_count) as is_local_cluster, _configure_ray_data():
        allocator = ResourceAllocator(scaling, 1, is_local_cluster, "--workers")
        resources = allocator.wait_for_resources(threading.Event())
        # From the object store, each node fetches the weights once, and no log shows credentials.
        aws_environment = get_aws_environment() if has_s3_audio(job.rows) else {}
        job_ref = ray.put((replace(job, rows=pa.table({})), aws_environment))
        group_by_file = job.background is not None
        shards = list(shard_rows(job.rows, job.worker_count * _SHARDS_PER_WORKER, group_by_file))
        responses = ray.data.from_arrow(shards).map_batches(
            _PredictorActor,
            fn_constructor_args=([job_ref], resources.thread_count, resources.use_gpu),
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(size=min(resources.worker_count, len(shards))),
            num_cpus=resources.cpus_per_worker,
            num_gpus=int(resources.use_gpu),
            runtime_env={"env_vars": ray_compat.NORMAL_PRIORITY_ENV},
        )
        completed_row_count = 0
        try:
            for batch in responses.iter_batches(batch_size=None, batch_format="pyarrow"):
                for response in map(pickle.loads, batch["response"].to_pylist()):
                    if "input_error" in response:
                        raise InputError(response["input_error"])
                    completed_row_count += response["row_count"]
                    observer.on_batch_inference_progress(completed_row_count, len(job.rows))
                    yield from response["predictions"]
        except ray.exceptions.RayError as error:
            raise_if_module_missing(error)
            raise RaytrainerError(f"A worker failed: {str(error)[-1000:]}") from None


@contextlib.contextmanager
def _configure_ray_data() -> Iterator[None]:
    """Preserve row order and disable Ray Data's output. Restore the caller's settings on exit."""
    logger = logging.getLogger("ray.data")
    previous_context = ray.data.DataContext.get_current()
    previous_level = logger.level
    context = previous_context.copy()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    ray_compat.set_data_context(context)
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
        ray_compat.set_data_context(previous_context)
