"""The `README.md` of an exported model."""

from raytrainer.config import Config
from raytrainer.models.compatibility import get_minimum_transformers_version
from raytrainer.models.packed_model import PackedModel
from raytrainer.records import RunResult, Scores
from raytrainer.tasks import Task

_TEMPLATE = """---
library_name: transformers
pipeline_tag: audio-classification
---

# `{name}`

A `{encoder}` encoder, fine-tuned with raytrainer to give each {task} one of {label_count} labels
(`id2label` in `config.json`). It takes mono audio at {sample_rate} Hz.

{score_table}

{score_notes}

```python
from transformers import AutoFeatureExtractor, {auto_class}

preprocessor = AutoFeatureExtractor.from_pretrained(directory)
inputs = preprocessor(samples, sampling_rate={sample_rate}, return_tensors="pt")
logits = {auto_class}.from_pretrained(directory)(**inputs).logits
```

This needs transformers {transformers_version} or later.
Give transformers one clip at a time, since padding changes some encoders' results.
The scores are from windows of {window_seconds:g} s for clips longer than that.
"""


def format_model_card(config: Config, model: PackedModel, task: Task, result: RunResult) -> str:
    """Return Markdown that describes `model`, which `config` trained, and its `result`."""
    encoder = config.model.encoder.replace("`", "")
    return _TEMPLATE.format(
        name=config.name.replace("`", ""),
        encoder="/".join(encoder.split("/")[-2:]),  # the rest of a local path is private
        task=task.name,
        label_count=len(task.labels),
        sample_rate=model.frame_spec.sample_rate,
        score_table=_format_score_table(result, task.metrics),
        score_notes=_format_score_notes(result),
        transformers_version=get_minimum_transformers_version(model),
        auto_class=task.auto_class,
        window_seconds=model.window_seconds,
    )


def _format_score_table(result: RunResult, metrics: tuple[str, ...]) -> str:
    lines = [f"| Split | Clips | {' | '.join(metrics)} |", "|" + "---|" * (2 + len(metrics))]
    for split, scores in {"valid": result.get("valid"), "test": result.get("test")}.items():
        if scores:
            values = " | ".join(_format_score(scores, metric) for metric in metrics)
            lines.append(f"| {split} | {scores['clips']} | {values} |")
    return "\n".join(lines)


def _format_score(scores: Scores, metric: str) -> str:
    text = f"{scores[metric]:.4f}"
    interval = scores.get("intervals", {}).get(metric)
    return f"{text} ({interval[0]:.3f} to {interval[1]:.3f})" if interval else text


def _format_score_notes(result: RunResult) -> str:
    """Return a Markdown list. It omits `result`'s warnings, which name files and speakers."""
    test_scores = result.get("test", {})
    notes = ["The validation scores selected this model, so they are optimistic."]
    if "intervals" in test_scores:
        notes.append(f"The ranges are 95% confidence intervals over {test_scores['resampled']}.")
    if "temperature" in result:
        notes.append(
            f"A temperature of {result['temperature']:.3g}, fitted on the validation clips, is "
            "already folded into the logits."
        )
    notes += dict.fromkeys([*result["caveats"], *test_scores.get("caveats", ())])
    return "\n".join(f"- {note}" for note in notes)
