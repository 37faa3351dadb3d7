"""Every route under /agent-lab/api. Paths, operation ids and the handlers' query parameters are released names."""

from functools import cache
from typing import Any

from ..runs.operations import get_run, list_runs, remove_run
from ..tasks.matrix import build_matrix, get_cell_detail
from ..tasks.operations import grade_idle_agent, read_task_checks
from ..tasks.suggestions import suggest_checks
from . import host_routes, job_routes, store_routes
from .openapi import build_openapi_document
from .routing import Route


@cache
def get_openapi_document() -> dict[str, Any]:
    """Return the OpenAPI document for `ROUTES`."""
    return build_openapi_document(ROUTES)


ROUTES = (
    Route("GET", "/status", "status", host_routes.get_status, "The version, the store, and whether a DSH is attached."),
    Route(
        "GET",
        "/health",
        "health",
        host_routes.check_health,
        "Tests the sandbox, and says why the model tools are off if they are.",
    ),
    Route("GET", "/catalog", "catalog", host_routes.get_catalog, "DSH's providers, models, efforts and presets."),
    Route("GET", "/sessions", "sessions", host_routes.list_sessions, "DSH's sessions, newest first."),
    Route("POST", "/sessions/record", "record_sessions", host_routes.record_sessions, "Records sessions as runs."),
    Route("POST", "/import", "import_file", store_routes.import_file, "Imports the log, ATIF or run file in the body."),
    Route("GET", "/runs", "list_runs", list_runs, "Runs, newest first."),
    Route("GET", "/runs/{run_id}", "show_run", get_run, "One run, with its trace."),
    Route("DELETE", "/runs/{run_id}", "remove_run", remove_run, "Removes a run."),
    Route("PUT", "/runs/{run_id}/task", "move_run", store_routes.move_run, "Moves a run to another task."),
    Route("GET", "/runs/{run_id}/atif", "export_run", store_routes.export_run, "The run as an ATIF trajectory."),
    Route("GET", "/runs/{run_id}/suggestions", "suggest_checks", suggest_checks, "Checks that a good run suggests."),
    Route(
        "POST",
        "/runs/{run_id}/preview",
        "preview_checks",
        store_routes.preview_checks,
        "Grades the run with unsaved checks. Runs no command.",
    ),
    Route(
        "POST",
        "/runs/{run_id}/commands",
        "run_commands",
        store_routes.collect_evidence,
        "The same, after running the commands that have no result.",
    ),
    Route(
        "GET", "/check", "check", store_routes.check_run, "The gate, for a run or for a task's latest run of a variant."
    ),
    Route("GET", "/compare", "compare", store_routes.compare_runs, "Two runs, call by call."),
    Route(
        "GET", "/compare/row", "compare_row", store_routes.compare_row, "The diffs of one row's arguments and result."
    ),
    Route("GET", "/compare/file", "compare_file", store_routes.compare_file, "The diff of one resulting file."),
    Route("GET", "/matrix", "matrix", build_matrix, "Tasks by variants."),
    Route(
        "GET",
        "/matrix/cell",
        "cell_detail",
        get_cell_detail,
        "A cell's runs, their grades, and the features of the failures.",
    ),
    Route("GET", "/tasks/{task_key}/checks", "task_checks", read_task_checks, "A task's checks and their revision."),
    Route("PUT", "/tasks/{task_key}/checks", "save_checks", store_routes.save_checks, "Replaces a task's checks."),
    Route("PUT", "/tasks/{task_key}/name", "name_task", store_routes.rename_task, "Names a task."),
    Route(
        "PUT",
        "/tasks/{task_key}/start-state",
        "set_start_state",
        store_routes.set_start_state,
        "Gives a task the start state of one of its runs.",
    ),
    Route(
        "GET",
        "/tasks/{task_key}/idle",
        "idle_judgement",
        grade_idle_agent,
        "Grades an agent that does nothing with the task's checks.",
    ),
    Route(
        "GET",
        "/tasks/{task_key}/suite",
        "export_suite",
        store_routes.export_suite,
        "A zip file with a new suite that contains the task.",
    ),
    Route(
        "POST",
        "/estimate",
        "estimate",
        job_routes.estimate_replay,
        "Validates a replay request and estimates its cost.",
    ),
    Route(
        "POST", "/jobs", "start_job", job_routes.start_replay, "Starts a replay job: baselines by variants by repeats."
    ),
    Route(
        "POST",
        "/suites/estimate",
        "estimate_suite",
        job_routes.estimate_suite,
        "Validates a suite and estimates its cost.",
    ),
    Route("POST", "/suites/jobs", "start_suite", job_routes.start_suite, "Starts a suite job."),
    Route("GET", "/jobs", "jobs", job_routes.list_jobs, "Jobs, newest first."),
    Route("GET", "/jobs/{job_id}", "job", job_routes.get_job, "One job and its trials."),
    Route(
        "GET",
        "/jobs/{job_id}/report",
        "get_report",
        job_routes.get_report,
        "The report of a suite job that has stopped.",
    ),
    Route("POST", "/jobs/{job_id}/cancel", "cancel_job", job_routes.cancel_job, "Cancels a job, or one of its trials."),
    Route(
        "POST", "/jobs/{job_id}/resume", "resume_job", job_routes.resume_job, "Runs the trials that have no result yet."
    ),
    Route(
        "GET",
        "/events",
        "events",
        job_routes.stream_events,
        "A `job` event at each change. With `job`, it ends when that job stops.",
    ),
    Route("GET", "/storage", "storage", store_routes.get_storage, "Disk usage, and what cleanup would free."),
    Route("POST", "/storage/gc", "free_storage", store_routes.free_storage, "Frees that space."),
    Route("GET", "/openapi.json", "openapi", get_openapi_document, "This API as an OpenAPI document."),
)
