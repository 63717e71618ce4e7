"""The commands at the top of docs/commands.md run as they are written."""

import gzip
import re
import shlex
from pathlib import Path

import pytest

from pmt.cli import main
from tests.ctr.logs import HEADER, as_text, criteo_rows, shop_rows, write

MANUAL = (Path(__file__).parents[2] / "docs/commands.md").read_text()


@pytest.mark.slow
def test_the_first_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for day in range(3):
        write(tmp_path / f"day_{day}.gz", gzip.compress(as_text(criteo_rows(), "\t").encode()))
    orders = [[*row, number] for number, row in enumerate(shop_rows())]
    write(tmp_path / "shop.csv", as_text([["bought", *HEADER[1:], "order_id"], *orders]))
    ratings = [[n % 5 + 1, n % 7, n / 2, n / 3] for n in range(30)]
    write(tmp_path / "ratings.csv", as_text([["stars", "user", "item_1", "item_2"], *ratings]))

    demo, *lines = re.search(r"```sh\n(.*?)```", MANUAL, re.S)[1].splitlines()
    assert demo.startswith("pmt demo")  # it starts Ray, and has a test of its own
    for line in lines:
        command, redirected, _ = line.partition(">")
        assert main(shlex.split(command, comments=True)[1:]) == 0, line
        output = capsys.readouterr().out
        assert not redirected or len(output.split()) == len(criteo_rows())
