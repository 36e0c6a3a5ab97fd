"""The tasks: utterance-level and frame-level classification, with their decoding and metrics."""

from raytrainer.tasks.base import Task
from raytrainer.tasks.frame import FrameTask
from raytrainer.tasks.prediction_only import MultiLabelTask, RegressionTask
from raytrainer.tasks.utterance import UtteranceTask

TASKS: dict[str, type[Task]] = {"utterance": UtteranceTask, "frame": FrameTask}
# By the `problem_type` of transformers' config.
PREDICTION_ONLY_TASKS: dict[str, type[Task]] = {
    "regression": RegressionTask,
    "multi_label_classification": MultiLabelTask,
}

__all__ = ["PREDICTION_ONLY_TASKS", "TASKS", "Task", "find_task_class"]


def find_task_class(architecture: str) -> type[Task] | None:
    """Return the task of the transformers class named `architecture`, or None if it has none."""
    for task_class in TASKS.values():
        if architecture.endswith(task_class.head_suffix):
            return task_class
    return None
