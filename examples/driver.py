"""Trains from Python, prints each epoch's validation score, and loads the trained model.

python examples/driver.py CONFIG [KEY=VALUE...]
"""

import sys
from typing import Any

import raytrainer


def print_epoch(record: dict[str, Any]) -> None:
    print(f"epoch {record['epoch']}: validation UAR {record['valid']['uar']:.3f}")


config_path, *arguments = sys.argv[1:]
overrides = dict(argument.split("=", 1) for argument in arguments)
try:
    result = raytrainer.train(config_path, overrides, callbacks=[print_epoch])
except raytrainer.InputError as error:
    sys.exit(f"Invalid input: {error}")

model = raytrainer.load(result.model_path)
print(f"labels of {result.model_path}: {', '.join(model.labels)}")
if test_scores := result.metrics.get("test"):
    print(f"test UAR {test_scores['uar']:.3f}")
    if intervals := test_scores.get("intervals"):  # absent with fewer than 4 test speakers
        print("95% CI: {:.3f} to {:.3f}".format(*intervals["uar"]))
