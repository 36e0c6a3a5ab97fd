import re
import shutil

import pytest

from raytrainer import InputError
from tests.support import run_job_on_cpu, train_with_launcher


@pytest.mark.parametrize("key", ["storage", "data.train"])
def test_path_missing_on_worker_is_reported_with_its_config_key(make_config, corpus, tmp_path, key):
    data_directory = shutil.copytree(corpus, tmp_path / "data")
    config = make_config({"data.train": data_directory / "train.csv"})
    missing_directory = tmp_path / "runs" if key == "storage" else data_directory

    def run_job_without_directory(job):
        missing_directory.rename(tmp_path / "unmounted")
        run_job_on_cpu(job)

    with pytest.raises(InputError, match=rf"{re.escape(str(missing_directory))}.*{key}.* S3"):
        train_with_launcher(config, run_job_without_directory)
