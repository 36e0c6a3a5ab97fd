"""Parses numbers that have locale-specific decimal and thousands separators."""

import pyarrow as pa
import pyarrow.compute as pc

# RE2 syntax. U+00A0 and U+202F are no-break spaces.
_GROUPED_INTEGER_PATTERN = r"^[1-9]\d{0,2}([,.' \x{a0}\x{202f}]\d{3})+$"  # 1,234 or 1.234
_GROUPED_DECIMAL_COMMA_PATTERN = r"^\d{1,3}([.' \x{a0}\x{202f}]\d{3})+,\d+$"  # 1.200,5 or 1 200,5
_GROUPED_DECIMAL_POINT_PATTERN = r"^\d{1,3}(,\d{3})+\.\d*$"  # 1,234.5
_INTEGER_PATTERN = r"^[+-]?\d+(\.0*)?$"
_FLOAT_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?$"


def parse_numbers(text: pa.ChunkedArray, integers_only: bool) -> pa.ChunkedArray:
    """Parse the strings in `text` as float64. Invalid and ambiguous values become null.

    With `integers_only`, fractions are invalid, and "1,234" and "1.234" are both 1234.
    """
    is_grouped_integer = pc.match_substring_regex(text, _GROUPED_INTEGER_PATTERN)
    if integers_only:
        text = pc.if_else(is_grouped_integer, pc.replace_substring_regex(text, r"\D", ""), text)
    # These are unambiguous, so their thousands separators can be removed.
    is_grouped_decimal = pc.match_substring_regex(text, _GROUPED_DECIMAL_COMMA_PATTERN)
    if pc.any(is_grouped_decimal).as_py():
        text = pc.if_else(is_grouped_decimal, pc.replace_substring_regex(text, r"[^\d,]", ""), text)
    has_commas = pc.any(pc.match_substring(text, ",")).as_py()
    has_points = pc.any(pc.match_substring(text, ".")).as_py()
    if has_commas and not has_points:
        text = pc.replace_substring(text, ",", ".")
    elif has_commas:
        # In a column that has decimal points, "1,234" is ambiguous; "1,5" and "1,234.5" are not.
        has_thousands_commas = pc.match_substring_regex(text, _GROUPED_DECIMAL_POINT_PATTERN)
        with_points = pc.if_else(is_grouped_integer, text, pc.replace_substring(text, ",", "."))
        text = pc.if_else(has_thousands_commas, pc.replace_substring(text, ",", ""), with_points)
    is_valid = pc.match_substring_regex(text, _INTEGER_PATTERN if integers_only else _FLOAT_PATTERN)
    return pc.if_else(is_valid, text, None).cast(pa.float64())
