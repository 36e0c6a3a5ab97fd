"""Writes config.md from the schema: python docs/generate_config.py"""

import json
from pathlib import Path

from raytrainer.config import Config

INTRO = """# Config

A config is plain YAML, and only `data.train` is required. Any key can also be given on the command
line, as in `train.epochs=5` or `augment.noise.snr_db=[5,15]`. Paths are relative to the working
directory. An unknown key is an error.

`off` turns an optional setting off. An augmentation is off until it is named, as `noise: on` or
with any of its keys; a range takes `[low, high]` or one number.

A config may have 1 MB, 32 levels of nesting, and 100,000 values with its aliases expanded.

<!-- Written by docs/generate_config.py from raytrainer/config/schema.py. -->
"""
HEADER = "\n| Key | Default | Meaning |\n|---|---|---|"


def page():
    lines = [INTRO + HEADER]
    for key, field in Config.iter_keys():
        if field.description is None:
            lines += [] if "." in key else [f"\n## {key}\n{HEADER}"]
            continue
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        shown = "" if default in (None, {}) else f"`{json.dumps(default).strip(chr(34))}`"
        lines.append(f"| `{key}` | {shown} | {field.description} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("config.md").write_text(page())
