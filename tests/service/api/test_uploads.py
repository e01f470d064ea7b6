"""Models and datasets over HTTP."""

import hashlib
import os
import socket
import uuid

import h5py
import httpx
import numpy as np
import openpyxl
import psutil
import pytest

from stretchmap.identity import upload_id
from tests.harness import wait_for
from tests.service.support import MATRIX, UNKNOWN, WAIT, blob_names, linear_onnx, npy, refused, request, succeed, upload

FORM = {"Content-Type": "multipart/form-data; boundary=B"}


def digest(content):
    return hashlib.sha256(content).hexdigest()


def part(name, content=b"x", field=b"file"):
    return b'--B\r\nContent-Disposition: form-data; name="%s"; filename="%s"\r\n\r\n%s\r\n' % (field, name, content)


def form(*parts):
    return b"".join(parts) + b"--B--\r\n"


def test_raw_and_multipart_uploads_are_one_model(http):
    content = linear_onnx()
    raw = http.post("/v1/models", params={"filename": "net.onnx"}, content=content)
    assert (raw.status_code, raw.json()["status"]) in [(202, "pending"), (200, "ready")]
    model = http.post("/v1/models", files={"file": ("other.bin", content)}, headers=WAIT).json()

    assert model["id"] == raw.json()["id"] == upload_id([("any", digest(content))])
    assert model["files"] == [{"name": "net.onnx", "size": len(content), "sha256": digest(content)}]
    assert (model["status"], model["format"], model["inputs"][0]["name"]) == ("ready", "onnx", "x")
    assert http.get(raw.headers["location"]).json() == model


def test_external_data_keeps_its_folder_and_its_odd_name(http):
    name = 'gewichte/größe; "1" 権重.bin'
    files = {"model.onnx": linear_onnx(external=name), name: MATRIX.T.tobytes()}
    model = http.post("/v1/models", files=[("file", item) for item in files.items()], headers=WAIT).json()
    assert model["id"] == upload_id([(name, digest(content)) for name, content in files.items()])
    assert succeed(http, request(model["id"]))["result"]["spectrum"]["sigma_max"]["mean"] == pytest.approx(3)


def test_a_dataset_is_inspected(http):
    dataset = http.get(f"/v1/datasets/{upload(http, 'dataset', npy(np.ones((7, 2))))}").json()
    assert (dataset["format"], dataset["count"], dataset["arrays"][0]["shape"]) == ("npy", 7, [7, 2])


def test_thousands_of_parts_in_ragged_pieces(http, service):
    files = {f"class {n % 7}/{n}.bin": b"\r\n--%d\r\n" % (n % 300) * (n % 200) for n in range(2500)}
    body = form(*(part(name.encode(), content) for name, content in files.items()))
    pieces = (body[start : start + 4099] for start in range(0, len(body), 4099))
    dataset = http.post("/v1/datasets", content=pieces, headers=FORM).json()
    assert dataset["id"] == upload_id([(name, digest(content)) for name, content in files.items()])
    assert set(map(digest, files.values())) <= blob_names(service.data_dir)
    assert http.delete(f"/v1/datasets/{dataset['id']}").status_code == 204
    assert not set(map(digest, files.values())) & blob_names(service.data_dir)


def test_a_large_upload_is_not_held_in_memory(http, service):
    process = psutil.Process(service.process.pid)
    before, seen, piece = process.memory_info().rss, [], os.urandom(2**20)

    def pieces():
        for _ in range(200):
            seen.append(process.memory_info().rss)
            yield piece

    dataset = http.post("/v1/datasets", content=pieces()).json()
    assert dataset["files"][0]["size"] == 200 * 2**20
    assert max(seen) - before < 60 * 2**20
    http.delete(f"/v1/datasets/{dataset['id']}")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (form(part(b"/etc/a")), "absolute"),
        (form(part(b"C:/a")), "absolute"),
        (form(part(b"a/../../b")), "`..`"),
        (form(part(b"a//b")), "empty"),
        (form(part(b"a%0Ab")), "control character"),
        (form(part(b"a\\b")), "backslash"),
        (form(part(b"a" * 256)), "too long"),
        (form(part(b"\xff.onnx")), "not UTF-8"),
        (form(part(b"a"), part(b"a", b"y")), "Two files are named 'a'"),
        (form(part(b"a/b/c"), part(b"a")), "also the folder"),
        (form(part(b"a", field=b"model")), "named 'model'"),
        (part(b"a", b"half of the fi"), "closing boundary"),
        (form(), "malformed"),
        (b"no form at all", "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_form_is_refused_and_stores_nothing(http, body, cause):
    before = [item["id"] for item in http.get("/v1/models").json()["items"]]
    assert cause in refused(http.post("/v1/models", content=body, headers=FORM), 422, "invalid_request")
    assert [item["id"] for item in http.get("/v1/models").json()["items"]] == before


def test_other_bad_bodies(http):
    assert "empty" in refused(http.post("/v1/models"), 422, "invalid_model")
    assert "empty" in refused(http.post("/v1/datasets", files={"file": ("a.npy", b"")}), 422, "invalid_dataset")
    assert "`..`" in refused(http.post("/v1/models?filename=../a", content=b"x"), 422, "invalid_request")
    unbounded = http.post("/v1/models", content=b"x", headers={"Content-Type": "multipart/form-data"})
    assert "no boundary" in refused(unbounded, 422, "invalid_request")
    refused(http.post("/v1/models", content=b"x", headers={"Content-Encoding": "gzip"}), 415, "invalid_request")


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("model", lambda: linear_onnx()[:60]),
        ("model", lambda: npy(np.ones(3))),
        ("dataset", lambda: npy(np.ones((50, 2)))[:-9]),
        ("dataset", lambda: npy(np.ones((0, 2)))),
    ],
    ids=["cut-short model", "foreign model", "cut-short dataset", "dataset without rows"],
)
def test_an_unreadable_file_becomes_an_invalid_upload(http, kind, content):
    answer = http.post(f"/v1/{kind}s", content=content(), headers=WAIT).json()
    assert (answer["status"], answer["error"]["code"]) == ("invalid", f"invalid_{kind}")


def test_an_abandoned_upload_leaves_nothing(http, service):
    marker = uuid.uuid4().hex.encode()

    def spooled():
        # A glob would trip over folders that other jobs remove meanwhile.
        return any("0" in names for _, _, names in os.walk(service.data_dir / "scratch"))

    url = httpx.URL(service.url)
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(b"POST /v1/models HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999\r\n\r\n" + marker)
        wait_for(spooled, "the upload to begin")
    wait_for(lambda: not spooled(), "the partial file to go")
    refused(http.get(f"/v1/models/{upload_id([('', digest(marker))])}"), 404, "not_found")


def test_pages_run_newest_first_and_survive_deletes(http):
    added = [http.post("/v1/datasets", content=uuid.uuid4().bytes).json()["id"] for _ in range(5)]
    first = http.get("/v1/datasets", params={"limit": 2}).json()
    http.delete(f"/v1/datasets/{added[3]}")
    second = http.get("/v1/datasets", params={"limit": 3, "cursor": first["next_cursor"]}).json()
    assert [item["id"] for item in first["items"] + second["items"]] == added[::-1]
    assert http.get("/v1/datasets", params={"limit": 1000}).json()["next_cursor"] is None


@pytest.mark.parametrize("collection", ["models", "datasets", "analyses"])
def test_unknown_ids_routes_and_parameters(http, collection):
    for method in ("GET", "DELETE"):
        assert UNKNOWN in refused(http.request(method, f"/v1/{collection}/{UNKNOWN}"), 404, "not_found")
    assert "no id" in refused(http.get(f"/v1/{collection}/%00'--"), 404, "not_found")
    refused(http.get(f"/v2/{collection}"), 404, "not_found")
    for query in ("cursor=abc", f"cursor={'9' * 30}", "limit=0", "limit=nan"):
        assert query.partition("=")[0] in refused(http.get(f"/v1/{collection}?{query}"), 422, "invalid_request")
    wrong = http.put(f"/v1/{collection}/{UNKNOWN}")
    refused(wrong, 405, "method_not_allowed")
    assert wrong.headers["allow"] == "GET, DELETE"


def test_the_readers_that_load_their_libraries_late_work_in_the_confined_child(http, tmp_path):
    book = openpyxl.Workbook()
    book.active.append([1.5, 2.5])
    book.save(tmp_path / "xlsx")
    with h5py.File(tmp_path / "h5ad", "w") as file:
        file["X"], file["obs/name"], file["var/name"] = [[1.5]], ["cell"], ["gene"]
        for table in ("obs", "var"):
            file[table].attrs.update({"_index": "name", "column-order": []})
    for format in ("xlsx", "h5ad"):
        found = http.post("/v1/datasets", content=(tmp_path / format).read_bytes(), headers=WAIT).json()
        assert (found["error"], found["format"], found["count"]) == (None, format, 1)


def test_a_large_table_is_parsed_once_and_its_copy_goes_with_it(http, service):
    before = blob_names(service.data_dir)
    rows = np.random.default_rng().random((120_000, 2))
    dataset = upload(http, "dataset", "\n".join(f"{a!r},{b!r}" for a, b in rows.tolist()).encode())
    (parsed,) = (blob_names(service.data_dir) - before) & {hashlib.sha256(rows.tobytes()).hexdigest()}
    body = request(upload(http, "model", linear_onnx()), points={"dataset": dataset, "limit": 5})
    assert succeed(http, body)["result"]["samples"]["analysed"] == 5
    # The job asks for the copy, so it finds the damage, drops it, and parses the text again.
    next((service.data_dir / "blobs").rglob(parsed)).write_bytes(b"damaged")
    assert succeed(http, body | {"seed": 1})["result"]["samples"]["analysed"] == 5
    assert f"The stored shard {parsed}" in service.log
    added = blob_names(service.data_dir) - before
    http.delete(f"/v1/datasets/{dataset}").raise_for_status()
    assert len(added - blob_names(service.data_dir)) >= 2
