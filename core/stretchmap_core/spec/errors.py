"""Errors and warnings with stable codes.

Only the standard library is imported here, so that the engine can raise these wherever torch runs.
"""

from dataclasses import dataclass

# code -> (HTTP status, title). Programs match on the codes: add to them, never rename one.
ERRORS: dict[str, tuple[int, str]] = {
    "invalid_request": (422, "The request is not valid"),
    "unauthorized": (401, "The request needs a valid API key"),
    "foreign_host": (403, "The service does not answer to this name"),
    "foreign_origin": (403, "Another site's page made the request"),
    "tenant_changed": (409, "The browser has signed in as another tenant"),
    "not_found": (404, "No such resource"),
    "method_not_allowed": (405, "The route does not take this method"),
    "conflict": (409, "The resource's state does not allow this"),
    "canceled": (409, "The analysis was canceled"),
    "invalid_model": (422, "The model cannot be read"),
    "missing_external_data": (422, "The model's weights are in a file that was not uploaded"),
    "unsupported_operator": (422, "The model uses an operator that is not supported"),
    "nondeterministic_model": (422, "The model's output is random"),
    "not_differentiable": (422, "The map has no usable derivative"),
    "format_not_allowed": (422, "This service does not open models that can run code"),
    "unknown_tensor": (422, "The model has no such tensor"),
    "invalid_dataset": (422, "The dataset cannot be read"),
    "shape_mismatch": (422, "The points do not fit the model"),
    "no_path": (422, "No path joins the two ends"),
    "singular_matrix": (422, "An end of the path is a singular matrix"),
    "not_linear_network": (422, "The model is not a chain of dense layers"),
    "singular_metric": (422, "The metric is singular"),
    "outside_metric_range": (422, "The outputs are not means of the metric's family"),
    "degenerate_slice": (422, "The rows do not span a plane"),
    "orbit_escaped": (422, "Every orbit leaves the range of numbers"),
    "unsupported_analysis": (422, "This analysis cannot be done on this map"),
    "not_a_classifier": (422, "The output is not a classifier's"),
    "unknown_metric": (422, "A rule names no number of the result"),
    "baseline_mismatch": (422, "The baseline measured something else"),
    "invalid_policy": (422, "The policy file cannot be read"),
    "invalid_report": (422, "The saved report cannot be read"),
    "limit_exceeded": (422, "A limit was exceeded"),
    "check_failed": (422, "The result failed verification"),
    "device_unavailable": (422, "The requested device is not available"),
    "device_failed": (500, "The GPU failed"),
    "out_of_memory": (422, "The job ran out of memory"),
    "timed_out": (422, "The job ran out of time"),
    "crashed": (500, "The process that ran the job crashed"),
    "worker_lost": (500, "The job's workers kept disappearing"),
    "damaged_file": (500, "A stored file is damaged or gone"),
    "internal_error": (500, "Stretchmap made an error"),
    "unavailable": (503, "The service cannot answer now"),
    "engine_changed": (409, "The service was upgraded before the job ran"),
    "webhook_not_allowed": (422, "The service may not send this webhook"),
    "invalid_settings": (500, "The service cannot start with these settings"),
    "not_installed": (500, "The light client cannot do this"),
}


class StretchmapError(Exception):
    """A failure that the user can act on: `code` is stable, and `detail` names the cause and the remedy."""

    def __init__(self, code: str, detail: str, *, status: int | None = None) -> None:
        super().__init__(detail)
        self.code = code
        self.detail = detail
        # A client may meet a code from a newer service.
        usual_status, self.title = ERRORS.get(code, (500, code))
        self.status = status or usual_status

    def __reduce__(self) -> tuple[object, ...]:
        # By default it is rebuilt from `detail` alone, which fails, and breaks or hangs a user's pool of processes.
        return type(self), (self.code, self.detail), self.__dict__


@dataclass(frozen=True)
class Notice:
    """A warning: the result stands, but the user should know this before relying on it."""

    code: str
    """Stable name of the warning."""
    message: str
    """What happened, what it means for the numbers, and what to do about it."""
