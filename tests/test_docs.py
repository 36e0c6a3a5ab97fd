"""Runs the documented commands verbatim, with a small encoder and without Ray, and checks links."""

import re
import shlex
import shutil
import sys

import pytest
import yaml

from benchmarks.without_ray import open_in_process_cluster
from raytrainer import cli, demo
from tests.support import REPOSITORY_ROOT

PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]


def read_code_blocks(page, language):
    return "".join(
        re.findall(rf"```{language}\n(.*?)```", (REPOSITORY_ROOT / page).read_text(), re.DOTALL)
    )


def test_documented_commands_and_python_example_succeed(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("raytrainer.api._open_ray_cluster", open_in_process_cluster)
    demo.write_corpus(tmp_path / "corpus", {"train": 5, "test": 1}, clips_per_speaker=3)
    shutil.copy(corpus / "audio/test0-1-ee.wav", "new.wav")
    demo.write_encoder(tmp_path / "encoder", **demo.SMALL_ENCODER_CONFIG | {"num_hidden_layers": 6})
    (tmp_path / "configs").mkdir()
    for name, text in (
        ("configs/emotion.yaml", (REPOSITORY_ROOT / "configs/emotion.yaml").read_text()),
        ("emotion.yaml", read_code_blocks("README.md", "yaml")),
    ):
        config = yaml.safe_load(text)
        config["model"]["encoder"], config["train"]["epochs"] = "encoder", 1
        (tmp_path / name).write_text(yaml.safe_dump(config))
    exec(read_code_blocks("docs/usage.md", "python"), {})
    lines = (
        read_code_blocks("README.md", "sh") + read_code_blocks("docs/results.md", "sh")
    ).splitlines()
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("raytrainer")]
    assert {command[1] for command in commands} == {
        "check",
        "train",
        "predict",
        "evaluate",
        "compare",
    }
    for command in commands:
        monkeypatch.setattr(sys, "argv", command)
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        assert exit_info.value.code == 0, (command, capsys.readouterr().err)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_and_referenced_files_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            assert f"#-{anchor}\n" in file.read_text().lower().replace(" ", "-"), anchor
    for path in re.findall(r"\b(?:cluster|configs|examples)/[\w.-]*\w", text):
        assert (REPOSITORY_ROOT / path).exists(), path
