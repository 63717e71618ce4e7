"""What a path or URL is taken to mean. None of them becomes a folder named after its scheme."""

import os
import sys
from pathlib import Path

import pytest
import torch

import pmt
from pmt.checkpoint import is_checkpoint
from pmt.files import location_of
from tests.checkpoint.models import Model
from tests.s3_fixtures import objects

IDS = torch.tensor([1, 2])


def assert_refused(url, reason):
    model, messages = pmt.Embedding(9, 2), []
    for call in (
        lambda: pmt.save(url, model),
        lambda: pmt.load(url, model),
        lambda: pmt.export(model, (IDS,), url),
        lambda: pmt.load_exported(url),
        lambda: is_checkpoint(url),
    ):
        with pytest.raises(pmt.CheckpointError, match=reason) as caught:
            call()
        messages.append(str(caught.value))
    assert not os.listdir()
    return " ".join(messages)


def test_a_file_url_is_the_local_path(tmp_path):
    url = (tmp_path / "a b").as_uri()
    pmt.save(url, Model(), extra=1)
    for path in (tmp_path / "a b", url, Path(url), url.replace("//", "//localhost", 1)):
        assert pmt.load(path, Model()) == 1


def test_a_url_in_a_path_object_still_leads_to_the_bucket(s3):
    pmt.save(Path(s3) / "run", Model(), extra=1)
    assert pmt.load(f"{s3}/run/", Model()) == 1
    assert not os.listdir()


def test_a_key_is_taken_as_it_is_written(s3):
    pmt.save(f"{s3}/lr=0.1 é 5%25", Model(), extra=1)
    assert "lr=0.1 é 5%25/checkpoint.json" in objects(s3)
    assert pmt.load(f"{s3}/lr=0.1 é 5%25", Model()) == 1


@pytest.mark.parametrize(
    "url", ["gs://b/k", "az://b/k", "abfss://c@a.dfs.core.windows.net/k", "https://host:8/b/k"]
)
def test_other_stores_have_addresses_too(url):
    assert str(location_of(url) / "../other") == url.removesuffix("k") + "other"  # contacts nobody


@pytest.mark.parametrize("url", ["hdfs://host/run", Path("s4://bucket/run"), "memory:///run"])
def test_an_unknown_scheme_is_refused(s3, url):
    assert_refused(url, "does not know the scheme")


def test_what_only_looks_like_a_url_is_refused(s3):
    assert_refused("file://run/1", "absolute path")
    assert_refused("s3://", "must have the form")
    assert_refused(Path(s3).absolute(), "made absolute")


@pytest.mark.parametrize(
    "url",
    [
        "s3://id:hunter2@bucket/run",
        "s3://id:hunter2/more@bucket/run",
        "s3://hunter2@bucket/run",
        "s3://bucket/run?X-Amz-Signature=hunter2",
        "s3://bucket?token=hunter2",
        "ftp://id:hunter2@host/run",
    ],
)
def test_a_url_with_a_secret_is_refused_without_repeating_it(s3, url):
    assert "hunter2" not in assert_refused(url, "environment|scheme")


def test_without_obstore_the_error_names_the_extra(s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    assert_refused(s3, "'urls' extra.*pip install obstore")


def test_working_files_cannot_be_in_a_bucket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(pmt.Error, match="takes a local folder, not a URL"):
        pmt.table(4, 2, storage=pmt.Disk("s3://bucket/rows"))
    assert not list(tmp_path.iterdir())
