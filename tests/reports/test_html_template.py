"""The JSON that an HTML report embeds."""

import json
import re

from agent_lab_sidecar.common.codec import Record
from agent_lab_sidecar.common.messages import Message
from agent_lab_sidecar.reports.html_template import measure_embedded_size, render_standalone_page

MESSAGE = Message("runs.no-end-snapshot", run_id="</script>")


class SampleReport(Record, frozen=True):
    note: Message
    arguments: object = None


def extract_report(report):
    pattern = r'<script type="application/json" id="report" data-message-key="([^"]+)">(.*?)</script>'
    return re.search(pattern, render_standalone_page("Title", report)).groups()


def test_message_is_embedded_in_both_languages():
    message_key, text = extract_report(SampleReport(MESSAGE))

    assert json.loads(text)["note"] == {
        message_key: {
            "en": "Run </script> has no snapshot of its resulting files.",
            "zh": "运行 </script> 没有最终文件的快照。",
        }
    }


def test_data_copied_from_another_report_does_not_match_message_key():
    _, earlier_text = extract_report(SampleReport(MESSAGE))
    copied_message = json.loads(earlier_text)["note"]

    message_key, text = extract_report(SampleReport(MESSAGE, copied_message))

    assert json.loads(text)["arguments"] == copied_message
    assert message_key not in copied_message


def test_measured_size_equals_embedded_size():
    report = SampleReport(MESSAGE, "<中文>")
    _, text = extract_report(report)

    assert measure_embedded_size(report) == len(text.encode())
