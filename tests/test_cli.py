import json
import signal
import subprocess
import sys
from typing import NamedTuple

import pytest
import yaml

import raytrainer
from benchmarks.scoring import write_classifier
from raytrainer import cli, demo
from raytrainer.config import load_config
from tests.support import REPOSITORY_ROOT, read_csv_rows, train_in_process, write_csv

CONFIG_PATHS = sorted((REPOSITORY_ROOT / "configs").glob("*.yaml"))


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture
def run_cli(monkeypatch, capsys):
    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["raytrainer", *map(str, arguments)])
        monkeypatch.setattr(
            "raytrainer.api._open_ray_cluster", None
        )  # these commands must not start Ray
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_cli


@pytest.fixture
def config_file(make_config, tmp_path):
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(make_config().model_dump(mode="json")))
    return tmp_path / "run.yaml"


def test_check_train_predict_and_evaluate(run_cli, config_file, corpus):
    exit_code, stdout, _ = run_cli("check", config_file, "--json", "train.epochs=3")
    audit = json.loads(stdout)
    assert (exit_code, audit["labels"]) == (0, ["ah", "ee", "oo"])
    assert audit["splits"]["train"]["clips"] == 12
    assert audit["splits"]["test"]["labels"]["ee"] == 2
    assert "Ready to train" in run_cli("check", config_file).stdout

    result = train_in_process(load_config(config_file))
    assert f"Model:  {result.model_path}" in run_cli("train", config_file).stdout

    manifest, options = corpus / "test.csv", ["--json", "--precision", "fp32"]
    paths = [row["path"] for row in read_csv_rows(manifest)]
    stdout = run_cli("predict", result.path, paths[3], manifest, *options).stdout
    predictions = [json.loads(line) for line in stdout.splitlines()]
    assert [prediction["path"] for prediction in predictions] == [paths[3], *paths]
    for prediction in predictions:
        assert list(prediction) == ["path", "label", "scores"]
        assert sum(prediction["scores"].values()) == pytest.approx(1)
    assert len(run_cli("predict", result.model_path, corpus / "audio").stdout.splitlines()) == 24

    scores = json.loads(run_cli("evaluate", result.path, manifest, *options).stdout)
    assert scores["confusion"] == result.metrics["test"]["confusion"]
    assert "as ee" in run_cli("evaluate", result.path, manifest, "data.label_column=label").stdout


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("train.epoch=1", "train.epochs"),
        ("data.train=missing.csv", "missing.csv"),
        ("data.valid={unknown_label_manifest}", "'uh'"),
        ("epochs", "key=value"),
        ("model.encoder=/no/model", "/no/model"),
    ],
)
def test_invalid_input_exits_with_status_2_before_ray_starts(
    run_cli, config_file, corpus, tmp_path, override, expected_message
):
    row = read_csv_rows(corpus / "valid.csv")[0] | {"label": "uh"}
    override = override.format(unknown_label_manifest=write_csv(tmp_path / "a.csv", [row]))
    exit_code, stdout, stderr = run_cli("train", config_file, override)
    assert (exit_code, stdout) == (2, "")
    assert expected_message in stderr
    assert "Traceback" not in stderr


def test_help_and_config_errors_do_not_import_torch_ray_or_pyarrow(tmp_path):
    for arguments in (["--help"], ["train", tmp_path / "missing.yaml"]):
        command = [sys.executable, "-X", "importtime", "-m", "raytrainer", *arguments]
        modules = set(subprocess.run(command, capture_output=True, text=True).stderr.split())
        assert "raytrainer.cli" in modules
        assert not modules & {"torch", "ray", "pyarrow"}


@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_overwrite_option_replaces_a_users_file(run_cli, corpus, tmp_path, command):
    write_classifier(tmp_path / "model", ["ah", "ee", "oo"])
    output = tmp_path / "labels.csv"
    output.write_text("my notes")
    arguments = [command, tmp_path / "model", corpus / "test.csv", "--output", output]
    exit_code, stdout, stderr = run_cli(*arguments)
    assert (exit_code, stdout, output.read_text()) == (2, "", "my notes")
    assert "--overwrite" in stderr
    assert run_cli(*arguments, "--overwrite").exit_code == 0
    assert run_cli(*arguments).exit_code == 0
    assert len(read_csv_rows(output)) == 6


# Sends SIGINT when a module is imported, and hides the exception, as some C extensions do.
INTERRUPT_ON_IMPORT_SOURCE = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
module_name = sys.argv.pop(1)
class InterruptingFinder:
    def find_spec(self, name, *_):
        if name == module_name:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise ImportError(name)
sys.meta_path.insert(0, InterruptingFinder())
runpy.run_module("raytrainer", run_name="__main__")
"""


@pytest.mark.parametrize("module_name", ["typer", "pydantic", "torch"])
def test_ctrl_c_during_imports_prints_no_traceback(module_name):
    command = [sys.executable, "-c", INTERRUPT_ON_IMPORT_SOURCE, module_name, "predict", "a", "b"]
    completed = subprocess.run(command, capture_output=True, text=True)
    assert (completed.returncode, completed.stderr) == (128 + signal.SIGINT, "")


def test_entry_point_imports_nothing_before_main():
    source = "import sys; old = {*sys.modules}; import raytrainer.cli; print(*{*sys.modules} - old)"
    modules = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    assert sorted(modules) == ["raytrainer", "raytrainer.cli"]
    assert [getattr(raytrainer, name).__name__ for name in raytrainer.__all__] == raytrainer.__all__


@pytest.mark.parametrize("config_path", CONFIG_PATHS, ids=lambda path: path.stem)
def test_example_config_trains(config_path, corpus, tmp_path):
    demo.write_encoder(tmp_path / "encoder", **demo.SMALL_ENCODER_CONFIG | {"num_hidden_layers": 6})
    labels = ["neutral", "angry", "happy", "sad"]
    rows = [
        row | {"label": labels[index % 4], "speaker": index // 4}
        for index, row in enumerate(read_csv_rows(corpus / "train.csv"))
    ]
    manifest = write_csv(tmp_path / "clips.csv", rows)
    overrides = {
        "data": {"train": manifest, "valid": None, "test": manifest, "allow_overlap": True},
        "storage": tmp_path,
        "model.encoder": tmp_path / "encoder",
        "train.max_steps": 2,
    }
    assert train_in_process(load_config(config_path, overrides)).metrics["test"]["clips"] == 12
