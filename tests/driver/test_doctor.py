import json
import sys

import pytest
import torch

from raytrainer import cli


def test_doctor_reports_versions_and_selected_kernels(corpus, tmp_path, monkeypatch, capsys):
    config_file = tmp_path / "run.yaml"
    config_file.write_text(f"model: {{encoder: {corpus / 'encoder'}}}")

    def run_doctor(option):
        command = ["raytrainer", "doctor", str(config_file), "scaling.device=cpu", option]
        monkeypatch.setattr(sys, "argv", command)
        with pytest.raises(SystemExit, match="0"):
            cli.main()
        return capsys.readouterr().out

    report = json.loads(run_doctor("--json"))
    assert torch.__version__.startswith(report["versions"]["torch"])
    assert report["devices"][0]["reason"] == "the fused kernels need a CUDA GPU"
    assert "reference kernels: model.kernels is reference" in run_doctor("model.kernels=reference")
