"""The steps of docs/deployment.md for a cluster: dump the database, copy the bucket, and load both elsewhere."""

import subprocess
from pathlib import Path

from obstore.store import from_url

from tests.cluster.servers import Postgres
from tests.harness import start_service
from tests.service.support import connect, endless_model, linear_onnx, request, succeed, upload


def test_a_backup_restores_results_and_artifacts_and_queues_running_jobs_again(s3, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    buckets = s3.new_url(), s3.new_url()

    def service_on(database, bucket):
        settings = {"DATABASE_URL": database.url, "STORAGE_URL": bucket, "LEASE_SECONDS": "3", "CONCURRENCY": "2"}
        return start_service({f"STRETCHMAP_{name}": value for name, value in settings.items()})

    with Postgres() as database, service_on(database, buckets[0]) as first, connect(first.url) as http:
        model = upload(http, "model", linear_onnx())
        before = succeed(http, request(model))
        files = {each["url"]: http.get(each["url"]).content for each in before["artifacts"]}
        running = http.post("/v1/analyses", json=request(upload(http, "model", endless_model()))).headers["location"]
        started = first.wait_for(lambda: http.get(running).json()["started_at"], "the job to start")

        programs = Path(database.program).resolve().parent
        dump = subprocess.check_output([programs / "pg_dump", database.url])
        source, copy = map(from_url, buckets)
        for each in source.list().collect():
            copy.put(each["path"], source.get(each["path"]).bytes())

    with Postgres() as database:
        subprocess.run([programs / "psql", "-v", "ON_ERROR_STOP=1", "-q", database.url], input=dump, check=True)
        with service_on(database, buckets[1]) as second, connect(second.url) as http:
            again = succeed(http, request(model))
            assert (again["cached"], again["result"]) == (True, before["result"])
            assert {url: http.get(url).content for url in files} == files
            assert not succeed(http, request(model, precision="float64"))["cached"]
            second.wait_for(lambda: http.get(running).json()["started_at"] > started, "the job to be taken again")
