"""The arguments and options that several commands share."""

from typing import Annotated

import typer

from raytrainer.config import Kernels, Precision

ConfigArgument = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML config file.")]
OverridesArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Config overrides, such as train.epochs=5."),
]
ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A run directory, its model/ directory, an s3:// URI or a Hub id."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
PrecisionOption = Annotated[
    Precision, typer.Option(help="auto selects the fastest that the hardware supports.")
]
KernelsOption = Annotated[
    Kernels, typer.Option(help="auto selects fused on a GPU that passes the self-test.")
]
WorkersOption = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Distribute the clips over N Ray workers."),
]
OutputOption = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        help="Save the predictions to a .parquet, .jsonl or .csv file, local or s3://.",
    ),
]
OverwriteOption = Annotated[
    bool,
    typer.Option(
        "--overwrite",
        help="Let --output replace a file that raytrainer did not write. Never replaces an input.",
    ),
]
