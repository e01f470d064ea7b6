"""The commands that start a service of their own."""

import os
import re
import shlex
import shutil
import signal
import socket

import psutil

from stretchmap import Client, example
from tests.harness import wait_for
from tests.service.cli.command import MANY_POINTS, read_until, run, started


def assert_all_end(processes):
    def alive(process):
        try:
            # An orphan stays a zombie where the first process of a container reaps none.
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert processes
    wait_for(lambda: not any(map(alive, processes)), f"the end of {processes}")


def test_ctrl_c_leaves_no_process_and_no_file_behind(tmp_path):
    with started("audit", example.MODEL, *MANY_POINTS, "--json", TMPDIR=str(tmp_path)) as process:
        read_until(process.stderr, "of 900,000 points done")
        descendants = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        errors = process.stderr.read()
        assert (process.wait(), process.stdout.read()) == (130, "")
    assert "The analysis was canceled" in errors
    assert "Traceback" not in errors
    assert_all_end(descendants)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_the_demo_reports_serves_until_stopped_and_leaves_its_cache(tmp_path):
    with started("demo", "--port", 0, "--data-dir", tmp_path) as process:
        report = read_until(process.stdout, "Your own model")
        assert "450 of 450 analysed" in report
        assert shutil.which(shlex.split(report.partition("Your own model:")[2])[0])
        with Client(re.search(r"http://127\.0\.0\.1:\d+", report)[0]) as client:
            assert client.audit(example.MODEL, example.DATA).cached
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait() == 0
    assert_all_end(descendants)

    again = run("audit", example.MODEL, example.DATA, "--data-dir", tmp_path)
    assert again.returncode == 0, again.stderr
    assert "from the cache" in again.stdout


def test_the_demo_says_when_its_port_is_busy():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        process = run("demo", "--port", port)
    assert process.returncode == 2
    assert str(port) in process.stderr
    assert "--port" in process.stderr
    assert "Traceback" not in process.stderr
