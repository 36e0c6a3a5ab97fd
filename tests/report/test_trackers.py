from pathlib import Path

import pytest

from tests.support import read_epoch_records


def test_resumed_run_continues_the_same_run_in_each_tracker(
    train, make_config, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    tracking = {"tracking": {"mlflow": "speech", "wandb": "speech"}}
    train(make_config(tracking))
    config = make_config(tracking | {"train.epochs": 4})
    result = train(config)
    assert "Warning" not in capsys.readouterr().err
    expected = [
        (record["step"], pytest.approx(record["valid"]["loss"]))
        for record in read_epoch_records(config)
    ]

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(f"{result.path}/tensorboard", purge_orphaned_data=False).Reload()
    assert [(event.step, event.value) for event in events.Scalars("valid/loss")] == expected
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 13))
    assert events.Scalars("test/uar")[-1].value == pytest.approx(result.metrics["test"]["uar"])

    import mlflow

    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("speech").experiment_id])
    losses = client.get_metric_history(run.info.run_id, "valid/loss")
    assert sorted((loss.step, loss.value) for loss in losses) == expected
    assert (run.info.status, run.data.params["train.lr"]) == ("FINISHED", "0.001")

    import wandb

    wandb.teardown()
    run_logs = list(Path("wandb").glob("offline-run-*/*.wandb"))
    assert len({file.name for file in run_logs}) == 1  # the file name contains the run ID
    assert all(b"valid/loss" in file.read_bytes() for file in run_logs)


def test_tracker_error_warns_once_and_does_not_fail_the_run(
    train, make_config, monkeypatch, capsys
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "unsupported://user:hunter2@host.invalid")
    assert train(make_config({"tracking.mlflow": "speech"})).metrics["steps"] == 6
    log = capsys.readouterr().err
    assert log.count("Failed to update MLflow") == 1
    assert "hunter2" not in log
