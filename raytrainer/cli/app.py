"""Declares the commands, and converts their errors to messages and exit statuses."""

import contextlib
import io
import json
import os
import sys
from typing import Annotated

import typer

import raytrainer
from raytrainer.cli import inference
from raytrainer.cli.parameters import ConfigArgument, JsonOption, OverridesArgument
from raytrainer.config import parse_overrides
from raytrainer.errors import InputError, Interrupted, RaytrainerError
from raytrainer.report import summaries

app = typer.Typer(
    help=raytrainer.__doc__,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

_CONFIG_KEYS = [key for key, field in raytrainer.Config.iter_keys() if field.description]
_CONFIG_KEYS_EPILOG = f"Config keys (see docs/config.md): {', '.join(_CONFIG_KEYS)}."
# Makes --train.epochs=5 an override instead of an unknown option.
_OVERRIDES_CONTEXT_SETTINGS = {"ignore_unknown_options": True}


@app.command(epilog=_CONFIG_KEYS_EPILOG, context_settings=_OVERRIDES_CONTEXT_SETTINGS)
def train(
    config: ConfigArgument, overrides: OverridesArgument = None, as_json: JsonOption = False
) -> None:
    """Train, evaluate and export a model, or resume an unfinished run."""
    with contextlib.redirect_stdout(sys.stderr):  # Ray prints its notices to stdout
        result = raytrainer.train(config, parse_overrides(overrides or []))
    print(json.dumps(result.metrics) if as_json else summaries.format_result(result))


@app.command(epilog=_CONFIG_KEYS_EPILOG, context_settings=_OVERRIDES_CONTEXT_SETTINGS)
def check(
    config: ConfigArgument, overrides: OverridesArgument = None, as_json: JsonOption = False
) -> None:
    """Validate the config, data, encoder and storage."""
    audit = raytrainer.check(config, parse_overrides(overrides or []))
    print(json.dumps(audit) if as_json else summaries.format_audit(audit))


app.command()(inference.predict)
app.command()(inference.evaluate)


@app.command()
def compare(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="Directories of finished runs.")
    ],
    as_json: JsonOption = False,
) -> None:
    """Compare the scores of runs, with significance tests."""
    comparison = raytrainer.compare(*runs)
    print(json.dumps(comparison) if as_json else summaries.format_comparison(comparison))


@app.command(context_settings=_OVERRIDES_CONTEXT_SETTINGS)
def doctor(
    config: Annotated[
        str | None,
        typer.Argument(metavar="[CONFIG]", help="A YAML config file. data.train is optional."),
    ] = None,
    overrides: OverridesArgument = None,
    as_json: JsonOption = False,
) -> None:
    """Show versions, devices and the kernels that each would use."""
    overrides = overrides or []
    if config and "=" in config and not os.path.exists(config):
        # CONFIG was omitted, so the first argument is an override.
        overrides, config = [config, *overrides], None
    diagnosis = raytrainer.doctor(config, parse_overrides(overrides))
    print(json.dumps(diagnosis) if as_json else summaries.format_diagnosis(diagnosis))


def _print_version_and_exit(is_requested: bool) -> None:
    if is_requested:
        print(raytrainer.__version__)
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version_and_exit, help="Print the version.")
    ] = False,
) -> None:
    pass


def run_command() -> None:
    """Run the command in `sys.argv`. A `RaytrainerError` is printed without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="raytrainer")
    except RaytrainerError as error:
        prefix = "" if isinstance(error, Interrupted) else "Error: "
        print(f"{prefix}{error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
