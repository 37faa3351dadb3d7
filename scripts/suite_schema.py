"""Regenerates schema/suite.schema.json from the records in `suite.format`."""

from pathlib import Path

from agent_lab_sidecar.common.codec import encode_indented
from agent_lab_sidecar.suite.format import build_suite_schema

if __name__ == "__main__":
    (Path(__file__).parents[1] / "schema" / "suite.schema.json").write_bytes(encode_indented(build_suite_schema()))
