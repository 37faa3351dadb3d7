"""Reads the run that a trial's recorded replies and results come from."""

from contextlib import suppress
from pathlib import Path

from ..common.errors import NotFoundError
from ..common.filesystem import read_regular_file
from ..common.messages import Message
from ..records.run import Run
from ..store.run_format import decode_run
from ..store.store import Store
from .spec import TrialSpec


def read_recording(store: Store, trial: TrialSpec) -> Run | None:
    """Return the recording that `trial` names, else its baseline if that still exists."""
    if trial.recording:
        try:
            return decode_run(read_regular_file(Path(trial.recording)), trial.recording)
        except OSError as error:
            message = Message("trials.recording-unreadable", path=trial.recording, reason=error.strerror)
            raise NotFoundError(message) from None
    with suppress(NotFoundError):
        return store.read_run(trial.baseline_id) if trial.baseline_id else None
    return None
