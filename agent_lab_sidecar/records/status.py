"""The status of a check, a run or a trial."""

from typing import Literal

Status = Literal["passed", "failed", "could-not-run"]
