import pytest
import yaml

from docs import generate_config
from raytrainer import InputError
from raytrainer.config import load_config, parse_overrides


@pytest.fixture
def load_yaml_config(tmp_path):
    def load_yaml_config(text, *overrides):
        (tmp_path / "experiment.yaml").write_bytes(text.encode())
        return load_config(tmp_path / "experiment.yaml", parse_overrides(overrides))

    return load_yaml_config


def test_scalars_are_converted_by_the_schema(load_yaml_config):
    config = load_yaml_config(
        "\ufeffdata:\r\n  train: 2024\r\n  label_map: {no: 007, 1.0: null}\r\n"
        "model: {layerdrop: off, freeze: None}\r\n"
        "train: {lr: 1e-4, patience: off, schedule: Cosine, class_weights: {on: 2}}\r\n"
        "augment:\r\nscaling:\r\n",
        "checkpoint.every_steps=5",
        "augment.noise.snr_db=[0, 5]",
        "data.test=a: b #1.csv",
    )
    assert (config.name, config.data.train, config.data.test) == (
        "experiment",
        ["2024"],
        ["a: b #1.csv"],
    )
    assert config.data.label_map == {"no": "007", "1.0": None}
    assert (config.model.layerdrop, config.model.freeze, config.train.patience) == (0, "none", None)
    assert (config.train.lr, config.train.schedule, config.train.class_weights) == (
        1e-4,
        "cosine",
        {"on": 2},
    )
    assert (config.checkpoint.every_steps, config.augment.noise.snr_db) == (5, (0, 5))


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("train: {epoch: 3}", "train.epoch: unknown key. Did you mean train.epochs?"),
        ("model: {pooling: mean}", "model.pooling: unknown key. The keys of model are: encoder,"),
        ("lr: 1", "Did you mean train.lr?"),
        ("train: {batch_size: 0}", "train.batch_size: should be greater than 0"),
        ("train: {lr: .nan}", "train.lr"),
        ("model: {freeze: half}", "model.freeze: should be 'conv', 'encoder' or 'none'"),
        ("model: wavlm", "model: should be a mapping"),
        ("name: ../elsewhere", "name: should be a directory name"),
        ("augment: {splice: on}", "augment.splice needs `task: frame`"),
        ("augment: {speed: {factor: [1.1, 0.9]}}", "lower bound first"),
        ("seed: 1\nseed: 2", "line 3: not plain YAML: duplicate key 'seed'"),
        ("seed: !!python/object/apply:os.getpid []", "not plain YAML"),
        ("seed: " + "[" * 99 + "]" * 99, "nested more than 32"),
        ("seed: &a [*a]", "aliases included"),
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60)),
            "aliases included",
        ),
        ("#" * 2_000_000, "larger than"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_config_error_names_the_cause(load_yaml_config, text, expected_message):
    with pytest.raises(InputError) as error_info:
        load_yaml_config("data: {train: a.csv}\n" + text)
    assert expected_message in str(error_info.value)


def test_reading_keys_survive_a_dump(load_yaml_config):
    config = load_config(
        {"data": {"train": "a.csv", "start_column": False, "split_map": {"A": "Test", "": None}}},
        parse_overrides(["data.split_column=Off", "data.filename_pattern=[a-z](?P<label>.)"]),
    )
    assert (config.data.start_column, config.data.split_column) == ("off", "off")
    loaded = load_yaml_config(yaml.safe_dump(config.model_dump(mode="json")))
    assert loaded.model_dump() == config.model_dump()
    assert config.data.dump_exported_settings() == {
        "split_map": {"A": "test", "": None},
        "filename_pattern": "[a-z](?P<label>.)",
        "label_map": {},
        "background": "neutral",
    }


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("data.filename_pattern=(", "not a valid regular expression"),
        ("data.filename_pattern=(.)", "should have a named group"),
        ("data.split_map={a: dev}", "should be 'train', 'valid' or 'test'"),
    ],
)
def test_invalid_reading_key_is_rejected(load_yaml_config, override, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_yaml_config("data: {train: a.csv}", override)


def test_only_data_train_is_required(load_yaml_config):
    with pytest.raises(InputError, match=r"data\.train: is required"):
        load_yaml_config("")
    assert load_yaml_config("", "data.train=a.csv").model.encoder == "microsoft/wavlm-base-plus"


def test_overrides_do_not_mutate_the_source_config():
    values = {"data": {"train": "a.csv"}, "train": {"epochs": 3}}
    config = load_config(load_config(values), {"train.lr": 1})
    assert (config.train.epochs, config.train.lr) == (3, 1)
    assert load_config(values, {"train.epochs": 4}).train.epochs == 4
    assert values["train"] == {"epochs": 3}


def test_config_reference_matches_the_schema():
    assert generate_config.PAGE_PATH.read_text() == generate_config.render_page()


@pytest.mark.parametrize(
    ("key", "expected_values"),
    [
        ("train.schedule", "`linear`, `cosine`, `constant`, `newbob`"),
        ("model.freeze", "`conv`, `encoder`, `none`, an integer"),
        ("scaling.workers", "`auto`, an integer, a range"),
        ("train.class_weights", "`balanced`, a mapping"),
    ],
)
def test_config_reference_lists_allowed_values(key, expected_values):
    lines = generate_config.render_page().splitlines()
    [row] = [line for line in lines if line.startswith(f"| `{key}` |")]
    assert row.endswith(f"Values: {expected_values}. |")
