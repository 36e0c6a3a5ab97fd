"""Caveats that are stored and shown with scores. Model cards publish them, so they name no data."""

from collections.abc import Mapping

import pyarrow.compute as pc

from raytrainer.data.corpus import Corpus

UNKNOWN_SPEAKERS = (
    "Speakers are unknown for some or all clips (data.speaker_column). If clips share speakers, "
    "the scores may be too high for new speakers, and any interval too narrow."
)


def find_split_caveats(corpora: Mapping[str, Corpus]) -> list[str]:
    """Return the reasons why scores on `corpora`, by split name, may not hold for new speakers."""
    speakers = {name: corpus.table["speaker"].unique() for name, corpus in corpora.items()}
    has_unknown_speakers = any(values.null_count for values in speakers.values())
    caveats = [UNKNOWN_SPEAKERS] if has_unknown_speakers else []
    training_speakers = speakers.pop("train")
    caveats += [
        f"The train and {name} splits share speakers, "
        f"so the {name} scores may be too high for new speakers."
        for name, values in speakers.items()
        if pc.is_in(values, training_speakers, skip_nulls=True).true_count
    ]
    return caveats
