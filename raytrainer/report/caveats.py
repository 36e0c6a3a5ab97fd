"""Collects the caveats to show beside stored scores, including those of earlier formats."""

from raytrainer.records import RunResult, Scores

_LEGACY_INTERVALS_CAVEAT = (
    "An earlier raytrainer computed these intervals over clips, so they may be too narrow for new "
    "speakers. `raytrainer evaluate` recomputes them."
)


def get_score_caveats(scores: Scores) -> list[str]:
    """Return the caveats of one split's `scores`."""
    if "caveats" in scores:
        return scores["caveats"]
    return [_LEGACY_INTERVALS_CAVEAT] if scores.get("resampled") == "clips" else []


def get_run_caveats(result: RunResult) -> list[str]:
    """Return the distinct caveats of the splits and the test scores in `result`."""
    # Earlier formats describe unknown and shared speakers only in their warnings.
    speaker_warnings = [text for text in result.get("warnings", ()) if "speakers" in text]
    caveats = result.get("caveats", speaker_warnings) + get_score_caveats(result.get("test", {}))
    return list(dict.fromkeys(caveats))
