"""How much memory a large upload adds to the service's process. Exits with status 1 at 100 MB or more.

python -m benchmarks.upload_memory [--megabytes 1024]
"""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

from tests.harness import start_service

TARGET = 100e6
PART = b'--B\r\nContent-Disposition: form-data; name="file"; filename="large.bin"\r\n\r\n'


def send(http: httpx.Client, megabytes: int, multipart: bool) -> float:
    """Upload random bytes and wait for their inspection. Returns the seconds until they were stored."""
    piece = os.urandom(2**20)
    pieces = [PART, *[piece] * megabytes, b"\r\n--B--\r\n"] if multipart else [piece] * megabytes
    headers = {"Content-Type": "multipart/form-data; boundary=B"} if multipart else {}
    start = time.perf_counter()
    answer = http.post("/v1/models", content=iter(pieces), headers=headers).raise_for_status()
    seconds = time.perf_counter() - start
    stored = http.get(answer.headers["location"], headers={"Prefer": "wait=600"}).json()
    if stored["files"][0]["size"] != megabytes * 2**20:
        sys.exit(f"The upload was not stored whole: {stored}")
    return seconds


def measure(megabytes: int, multipart: bool) -> int:
    # A new service each time: memory that one upload left to the allocator would hide the next one's.
    with (
        start_service() as service,
        httpx.Client(base_url=service.url, trust_env=False, timeout=660) as http,
        ThreadPoolExecutor(1) as pool,
    ):
        process = psutil.Process(service.process.pid)
        send(http, 1, multipart)
        peak = before = process.memory_info().rss
        upload = pool.submit(send, http, megabytes, multipart)
        while not upload.done():
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.002)
    body = "multipart" if multipart else "raw"
    print(f"{body:9}  {megabytes} MiB stored in {upload.result():.1f} s; peak memory +{(peak - before) / 1e6:.0f} MB")
    return peak - before


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1024)
    size = parser.parse_args().megabytes
    sys.exit(max(measure(size, multipart) for multipart in (False, True)) >= TARGET)
