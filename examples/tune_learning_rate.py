"""Searches the encoder's learning rate with Ray Tune. Each trial is a separate, resumable run.

Start Ray with cluster/start.sh, then:
python examples/tune_learning_rate.py CONFIG --rates 3e-5 1e-4 3e-4
"""

import argparse
import os

# Makes Ray connect over loopback, where the node listens, instead of the external IP address.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import ray
from ray import tune

import raytrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("config", type=os.path.abspath)
parser.add_argument("--rates", type=float, nargs="+", default=[3e-5, 1e-4, 3e-4])
parser.add_argument("--at-once", type=int, default=1, help="maximum number of concurrent trials")
options = parser.parse_args()
working_directory = os.getcwd()


def run_trial(hyperparameters: dict[str, float]) -> None:
    # Tune starts each trial in a temporary directory, but config paths are relative to this one.
    os.chdir(working_directory)
    learning_rate = hyperparameters["lr"]
    result = raytrainer.train(
        options.config,
        {"name": f"lr-{learning_rate:g}", "train.lr": learning_rate, "scaling.workers": 1},
        callbacks=[lambda record: tune.report(record["valid"])],
    )
    tune.report({"uar": result.metrics["valid"]["uar"], "run": result.path})


ray.init("auto", runtime_env={"py_modules": [raytrainer]}, log_to_driver=False)
# A trial runs only the driver, pinned to this node. Its workers reserve their own CPUs and GPUs.
driver_resources = {f"node:{ray.util.get_node_ip_address()}": 0.001}
results = tune.Tuner(
    tune.with_resources(run_trial, tune.PlacementGroupFactory([driver_resources])),
    param_space={"lr": tune.grid_search(options.rates)},
    tune_config=tune.TuneConfig(metric="uar", mode="max", max_concurrent_trials=options.at_once),
    run_config=tune.RunConfig(storage_path=os.path.join(working_directory, "runs/tune"), verbose=0),
).fit()
if results.errors:
    raise results.errors[0]
best = results.get_best_result()
print(f"best: lr {best.config['lr']:g}, UAR {best.metrics['uar']:.3f}, in {best.metrics['run']}")
