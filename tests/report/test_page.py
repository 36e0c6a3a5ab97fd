import csv
import time
from pathlib import Path

import pytest

from tests.support import read_csv_rows, write_csv

# The new labels must be escaped in HTML, SVG, matplotlib's mathtext and CSV.
UNSAFE_LABEL_MAP = {
    "ah": "<script>document.title='x'</script>",
    "ee": "=$a^{b$ & 喜び",
    "oo": "_</svg><img src=x>",
}


@pytest.fixture(scope="module")
def browser(require_tool):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        disable_dns = "--host-resolver-rules=MAP * ~NOTFOUND"
        yield playwright.chromium.launch(
            executable_path=require_tool("chromium"), args=[disable_dns]
        )


@pytest.mark.parametrize(
    ("settings", "expected_texts"),
    [
        (
            {},
            ["Highest-confidence misclassifications", "Learned layer weights", "too few speakers"],
        ),
        ({"task": "frame", "data.background": UNSAFE_LABEL_MAP["ah"]}, ["Timelines", "EDER"]),
        ({"data.folds": 2}, ["fold-2", "±", "Validation mean", "95%"]),
    ],
)
def test_report_is_self_contained_responsive_and_escapes_labels(
    train, make_config, corpus, tmp_path, browser, settings, expected_texts
):
    rows = read_csv_rows(corpus / "test.csv")
    mislabelled_rows = [row | {"label": "ee"} for row in rows[:3]]
    manifest = write_csv(tmp_path / "test.csv", mislabelled_rows + rows[3:])
    data = {"label_map": UNSAFE_LABEL_MAP, "test": manifest}
    result = train(make_config({"data": data} | settings))

    report_url = Path(result.path, "report.html").as_uri()
    page, requested_urls = browser.new_page(), []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(report_url)
    assert [url for url in requested_urls if not url.startswith("data:")] == [report_url]

    text = page.inner_text("body")
    common_headings = ("Confusion matrix", "Per speaker", "Throughput")
    for expected in (*common_headings, *UNSAFE_LABEL_MAP.values(), *expected_texts):
        assert expected in text
    assert page.locator("script, img").count() == 0
    assert page.title().startswith("run")
    assert UNSAFE_LABEL_MAP["ee"] in page.locator("svg text").all_text_contents()
    expected_uar = result.metrics.get("mean", result.metrics["test"])["uar"]
    assert page.inner_text("#uar") == f"{expected_uar:.3f}"

    for width in (1400, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert min(svg.bounding_box()["width"] for svg in page.locator("svg").all()) > 280

    csv_rows = csv.reader(Path(result.path, "predictions.csv").read_text().splitlines())
    assert not [cell for row in csv_rows for cell in row if cell.startswith("=")]


def test_report_is_updated_during_training_and_marks_restarts(train, make_config, tmp_path):
    report = tmp_path / "runs/run/report.html"

    def wait_for_report_and_fail_in_epoch_2(record):
        deadline = time.monotonic() + 60
        while not report.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        if record["epoch"] == 2:
            raise KeyError("callback error")

    with pytest.raises(KeyError, match="callback error"):
        train(make_config(), callbacks=[wait_for_report_and_fail_in_epoch_2])
    assert "Not finished" in report.read_text()
    assert ">restart<" not in report.read_text()

    records = []
    train(make_config(), callbacks=[records.append])
    assert [record["epoch"] for record in records] == [2]
    assert "Test scores on 6 clips" in report.read_text()
    assert ">restart<" in report.read_text()
    assert report.stat().st_mtime_ns <= report.with_name("result.json").stat().st_mtime_ns
