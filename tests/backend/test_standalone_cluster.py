"""Ray jobs, Python drivers and the CLI on a cluster from `cluster/start.sh`, with storage in S3.

The cluster's environment has raytrainer's dependencies, but not raytrainer.
"""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import yaml

import raytrainer
from benchmarks.s3_server import SECRET_ACCESS_KEY
from benchmarks.without_ray import open_in_process_cluster
from raytrainer import cli
from raytrainer.inference import prediction_io
from raytrainer.runs.record_io import read_result
from raytrainer.storage import StoragePath, run_files
from tests.support import (
    LOOPBACK_HOSTS,
    REPOSITORY_ROOT,
    SOCKET_AUDIT_HOOK_SOURCE,
    read_csv_rows,
    write_csv,
)

pytest.importorskip("ray")

STORAGE = StoragePath("s3://bucket/standalone")


def find_free_ports(count):
    """All sockets stay open until the last is bound, so that no port is returned twice."""
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory, corpus):
    directory = tmp_path_factory.mktemp("project")
    shutil.copytree(corpus, directory / "corpus")
    config = {
        "data": {split: f"corpus/{split}.csv" for split in ("train", "valid", "test")},
        "model": {"encoder": "corpus/encoder"},
        "train": {"epochs": 2, "batch_size": 4},
        "storage": STORAGE.url,
    }
    (directory / "run.yaml").write_text(yaml.safe_dump(config))
    return directory


def create_venv_without_raytrainer(directory):
    """Create a venv in `directory`, and return the environment variables that activate it.

    It imports from this interpreter's site-packages, but does not process the .pth files there,
    one of which provides the editable install.
    """
    venv.create(directory, symlinks=True)
    site_packages = next(directory.glob("lib/*/site-packages"))
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    ray_script = directory / "bin/ray"
    ray_script.write_text(f'#!/bin/sh\nexec {directory}/bin/python -m ray.scripts.scripts "$@"\n')
    ray_script.chmod(0o755)
    import_command = [directory / "bin/python", "-I", "-c", "import raytrainer"]
    assert subprocess.run(import_command, capture_output=True).returncode != 0
    return {"PATH": f"{directory}/bin:{os.environ['PATH']}", "PIP_NO_INDEX": "1"}


@pytest.fixture(scope="module")
def run_command(s3, project_directory):
    """Start a head node, and yield a function that runs a command in `project_directory`."""
    with tempfile.TemporaryDirectory(prefix="rt-", dir="/tmp") as home_directory:
        Path(home_directory, "sitecustomize.py").write_text(SOCKET_AUDIT_HOOK_SOURCE)
        connection_log = Path(home_directory, "connections")
        dashboard_port, head_port, agent_port = find_free_ports(3)
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "GLOO_"))}
        environment |= {
            "HOME": home_directory,
            "RAY_TMPDIR": home_directory,
            "PYTHONPATH": home_directory,
            "CONNECTION_LOG": str(connection_log),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard_port}",
        }

        def run_and_check(*command, expected_status=0):
            completed = subprocess.run(
                list(map(str, command)),
                cwd=project_directory,
                env=environment,
                capture_output=True,
                text=True,
                timeout=240,
            )
            assert completed.returncode == expected_status, completed.stdout + completed.stderr
            return completed

        start_command = [
            REPOSITORY_ROOT / "cluster/start.sh",
            "--block",
            "--num-cpus=2",
            f"--port={head_port}",
            f"--dashboard-port={dashboard_port}",
            f"--dashboard-agent-listen-port={agent_port}",
        ]
        venv_variables = create_venv_without_raytrainer(Path(home_directory, "venv"))
        head_node = psutil.Popen(
            start_command,
            cwd=home_directory,
            env=environment | venv_variables,
            stdout=subprocess.PIPE,
            text=True,
        )
        try:
            assert any("block forever" in line for line in head_node.stdout)
            yield run_and_check
        finally:
            for process in [*head_node.children(recursive=True), head_node]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        assert set(connection_log.read_text().split()) <= LOOPBACK_HOSTS


def test_job_server_rejects_invalid_auth_token(run_command):
    completed = run_command("env", "RAY_AUTH_TOKEN=wrong", "ray", "job", "list", expected_status=1)
    assert "uthentication" in completed.stderr


def test_stopped_job_resumes_when_resubmitted(run_command, project_directory, s3, tmp_path):
    working_directory = shutil.copytree(project_directory, tmp_path / "clone")
    shutil.copytree(REPOSITORY_ROOT / "raytrainer", working_directory / "raytrainer")
    for name in (".gitignore", "requirements.txt"):
        shutil.copy(REPOSITORY_ROOT / name, working_directory)
    submit_command = [
        *("ray", "job", "submit"),
        *("--working-dir", working_directory),
        *("--runtime-env", REPOSITORY_ROOT / "cluster/runtime-env.yaml"),
    ]
    entrypoint = ["--", "python", "-m", "raytrainer", "train", "run.yaml", "name=job"]
    training_options = ["scaling.workers=2", "train.epochs=6", "checkpoint.every_steps=3"]
    train_command = [*entrypoint, *training_options]
    with ThreadPoolExecutor() as pool:  # the two jobs start concurrently
        rejected = pool.submit(
            run_command, *submit_command, *entrypoint, "storage=runs", expected_status=1
        )
        run_command(*submit_command, "--no-wait", "--submission-id=first", *train_command)
        run_path = STORAGE / "job"
        deadline = time.monotonic() + 120
        while not (run_path / run_files.METRICS).stat():
            assert time.monotonic() < deadline, run_command("ray", "job", "logs", "first").stdout
            time.sleep(0.05)
        with s3.simulate_outage():  # with every_steps, this blocks training until the job stops
            run_command("ray", "job", "stop", "first")
    rejected_log = rejected.result().stdout
    assert "temporary working directory" in rejected_log and "s3://" in rejected_log
    # The job's driver received SIGTERM.
    assert "Saving a checkpoint, then stopping" in run_command("ray", "job", "logs", "first").stdout

    log = run_command(*submit_command, *train_command).stdout
    assert "Resuming from step" in log and "succeeded" in log
    assert log.count("Training up to") == log.count("Epoch 6:") == 1
    assert "\r" not in log and "pid=" not in log
    result = read_result(run_path)
    assert result and result["restarts"] == 1
    stored_config = yaml.safe_load((run_path / run_files.CONFIG).read_bytes())
    assert stored_config["data"]["train"] == "corpus/train.csv"
    assert SECRET_ACCESS_KEY not in log + run_command("ray", "job", "list").stdout
    for name in run_path.list_files():
        assert SECRET_ACCESS_KEY.encode() not in (run_path / name).read_bytes(), name


def test_driver_example_connects_to_running_cluster(run_command):
    completed = run_command(
        "python", REPOSITORY_ROOT / "examples/driver.py", "run.yaml", "name=driver"
    )
    assert "Joining the Ray cluster" in completed.stderr
    line_prefixes = [line.split(":")[0] for line in completed.stdout.splitlines()]
    assert line_prefixes[:2] == ["epoch 1", "epoch 2"]
    assert (STORAGE / "driver" / run_files.REPORT).stat()


def test_tune_example_reports_trial_with_highest_validation_uar(run_command):
    script = REPOSITORY_ROOT / "examples/tune_learning_rate.py"
    completed = run_command("python", script, "run.yaml", "--rates", "1e-3", "1e-4", "--at-once=2")

    uar_by_learning_rate = {}
    for learning_rate in (1e-3, 1e-4):
        run_path = STORAGE / f"lr-{learning_rate:g}"
        stored_config = yaml.safe_load((run_path / run_files.CONFIG).read_bytes())
        assert stored_config["train"]["lr"] == learning_rate
        result = read_result(run_path)
        assert result and result["steps"] == 6
        uar_by_learning_rate[learning_rate] = result["valid"]["uar"]

    match = re.search(r"best: lr (\S+), UAR (\S+), in (\S+)", completed.stdout)
    assert match, completed.stdout
    reported_learning_rate, reported_uar, reported_url = match.groups()
    max_uar = max(uar_by_learning_rate.values())
    assert uar_by_learning_rate[float(reported_learning_rate)] == max_uar
    assert reported_uar == f"{max_uar:.3f}"
    assert reported_url == (STORAGE / f"lr-{reported_learning_rate}").url


def test_cli_batch_inference_matches_in_process_inference(
    run_command, project_directory, corpus, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(project_directory)
    monkeypatch.setattr("raytrainer.api._open_ray_cluster", open_in_process_cluster)
    monkeypatch.setattr(sys, "argv", ["raytrainer", "train", "run.yaml", "--json"])
    with pytest.raises(SystemExit, match="0"):
        cli.main()
    train_result = json.loads(capsys.readouterr().out)
    model_url = (STORAGE / "run").url
    rows = read_csv_rows(corpus / "test.csv")
    (tmp_path / "corrupt.wav").write_text("not audio")
    rows.insert(2, rows[0] | {"path": str(tmp_path / "corrupt.wav")})
    manifest = write_csv(tmp_path / "clips.csv", rows)

    output_path = STORAGE / "labels.parquet"
    predict_command = ["raytrainer", "predict", model_url, manifest, "--workers=2"]
    completed = run_command(*predict_command, "--output", output_path.url, expected_status=2)
    assert "row 4" in completed.stderr
    assert completed.stdout == f"6 predictions are in {output_path.url}\n"
    predictions = prediction_io.read_predictions(output_path)
    assert [row["path"] for row in predictions] == [row["path"] for row in rows]
    assert "corrupt.wav" in predictions.pop(2)["error"]
    expected_predictions = raytrainer.load(model_url).predict(corpus / "test.csv")
    for actual, expected in zip(predictions, expected_predictions, strict=True):
        assert actual["scores"] == pytest.approx(expected["scores"], abs=1e-3)

    evaluate_command = ["raytrainer", "evaluate", model_url, manifest, "--workers=1", "--json"]
    scores = json.loads(run_command(*evaluate_command, expected_status=2).stdout)
    assert scores["confusion"] == train_result["test"]["confusion"]
    assert len(scores["errors"]) == 1
