"""`pmt serve` as a process: its defaults, its failures and its end."""

import contextlib
import inspect
import re
import signal
import socket
import subprocess
import sys

import pytest
import torch

from pmt.cli import SERVE_DEFAULTS, main
from pmt.server import create_app
from tests.helpers import run_python
from tests.server.harness import Client, scores, wait_until


@contextlib.contextmanager
def command(path, *options):
    line = [sys.executable, "-m", "pmt", "serve", path, "--port", "0", *options]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while "listening" not in said:
                more = process.stderr.readline()
                assert more, said
                said += more
            yield process, Client(int(re.search(r"http://127\.0\.0\.1:(\d+)", said)[1]))
        finally:
            process.kill()


def refuses_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.slow
@pytest.mark.parametrize("shards", ["0", "1"])
def test_it_listens_on_loopback_and_finishes_its_requests_on_sigterm(chain, shards):
    with (
        command(chain.folder, "--shards", shards) as (process, client),
        client.half_sent() as finish,
    ):
        process.send_signal(signal.SIGTERM)
        wait_until(lambda: refuses_connections(client.port))
        status, reply = finish()
        assert status == 200
        torch.testing.assert_close(scores(reply), chain.results["10"]["score"])
        assert process.wait(60) == 0
        assert process.stderr.read() == ""


def test_a_failure_to_start_is_one_line(chain, tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", str(chain.folder), "--port", str(port)]) == 1
    assert re.fullmatch(f"pmt: error: cannot listen on .*{port}.*\n", capsys.readouterr().err)
    assert main(["serve", str(tmp_path), "--port", "0"]) == 1
    assert re.fullmatch("pmt: error: .* is not an export, .*\n", capsys.readouterr().err)


@pytest.mark.parametrize("option", ["--name=a/b", "--port=65536", "--poll=0", "--max-bytes=0"])
def test_a_wrong_option_is_named(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "export", option])
    assert f"argument {option.partition('=')[0]}: must be" in capsys.readouterr().err


def test_the_command_and_the_function_have_the_same_defaults():
    parameters = inspect.signature(create_app).parameters
    shared = {name: parameters[name].default for name in SERVE_DEFAULTS if name in parameters}
    assert shared | {"host": "127.0.0.1", "port": 8000, "shards": 0} == SERVE_DEFAULTS


@pytest.mark.slow
def test_only_the_server_needs_its_extra():
    code = """
        import sys
        from pmt.cli import main
        assert not {"starlette", "uvicorn", "prometheus_client", "msgspec"} & {*sys.modules}
        sys.modules["uvicorn"], sys.stderr = None, sys.stdout
        assert main(["serve", "export"]) == 1
    """
    assert run_python(code).strip().endswith("needs uvicorn: pip install 'torch-pmt[serve]'")
