"""A shell command for each route of the API, on the bundled example. Each first makes whatever it needs."""

import hashlib
import json
import shlex
from functools import cache
from pathlib import Path
from typing import Any

from stretchmap import example
from stretchmap.identity import upload_id
from stretchmap.store.keys import analysis_id
from stretchmap_core.spec.catalog import REQUESTS
from stretchmap_core.spec.version import ENGINE_VERSION


def example_calls(url: str, needs_key: bool) -> dict[str, str]:
    """By `operationId`, for the service at `url`. Ids follow from content, so they can be written out."""
    key = ' -H "Authorization: Bearer $STRETCHMAP_API_KEY"' * needs_key

    def curl(path: str, *options: str, body: Any = None) -> str:
        sent = () if body is None else ("-H", "Content-Type: application/json", "-d", json.dumps(body))
        return shlex.join(["curl", "-sS", url + path, *options, *sent]) + key * path.startswith("/v1")

    def upload(collection: str, file: Path) -> str:
        sent = curl(f"/v1/{collection}?filename={file.name}", "--data-binary", "@-", *wait)
        return f"{curl(f'/static/{file.name}')} | {sent}"

    def after(steps: list[str], last: str) -> str:
        return "\n".join([*(f"{step} >/dev/null" for step in steps), last])

    wait, delete = ("-H", "Prefer: wait=60"), ("-X", "DELETE")
    model, data = upload("models", example.MODEL), upload("datasets", example.DATA)
    model_path, data_path = f"/v1/models/{_id_of(example.MODEL)}", f"/v1/datasets/{_id_of(example.DATA)}"
    audit = {"model": _id_of(example.MODEL), "points": {"dataset": _id_of(example.DATA)}}
    hidden, slow = audit | {"output": "@hidden"}, audit | {"null_draws": 1000}
    own, other, unfinished = (
        analysis_id(REQUESTS.validate_python(each), ENGINE_VERSION) for each in (audit, hidden, slow)
    )
    path, audited = f"/v1/analyses/{own}", [model, data, curl("/v1/analyses", *wait, body=audit)]
    rules = {"rules": [{"metric": "spectrum.sigma_max.mean", "max": 100}]}
    return {
        "upload_model": model,
        "list_models": curl("/v1/models"),
        "get_model": after([model], curl(model_path)),
        "delete_model": after([model], curl(model_path, *delete)),
        "upload_dataset": data,
        "list_datasets": curl("/v1/datasets"),
        "get_dataset": after([data], curl(data_path)),
        "delete_dataset": after([data], curl(data_path, *delete)),
        "get_limits": curl("/v1/limits"),
        "submit_analysis": after(audited[:-1], audited[-1]),
        "list_analyses": curl("/v1/analyses?limit=5"),
        "get_analysis": after(audited, curl(path)),
        "delete_analysis": after(audited, curl(path, *delete)),
        "cancel_analysis": after(
            [model, data, curl("/v1/analyses", body=slow)], curl(f"/v1/analyses/{unfinished}/cancel", "-X", "POST")
        ),
        "follow_analysis": after([model, data, curl("/v1/analyses", body=audit)], curl(f"{path}/events", "-N")),
        "judge_analysis": after(audited, curl(f"{path}/verdict", body=rules)),
        "get_artifact": after(audited, curl(f"{path}/artifacts/report.html", "-O")),
        "list_samples": after(audited, curl(f"{path}/samples?limit=3")),
        "download_samples": after(audited, curl(f"{path}/samples.csv", "-O")),
        "compare_analyses": after(
            [*audited, curl("/v1/analyses", *wait, body=hidden)],
            curl(f"{path}/comparison?baseline={other}", "-o", "comparison.html"),
        ),
        "get_health": curl("/healthz"),
        "get_readiness": curl("/readyz"),
        "get_metrics": curl("/metrics"),
    }


@cache
def _id_of(file: Path) -> str:
    return upload_id([(file.name, hashlib.sha256(file.read_bytes()).hexdigest())])
