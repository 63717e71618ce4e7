"""Only the variables of a URL's own service count, and only by their exact names."""

import os

import pytest

import pmt
from pmt.files import location_of
from tests.checkpoint.models import Model
from tests.s3_fixtures import unused_endpoint

ENDPOINTS = {
    "s3://b/k": ["AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"],
    "az://b/k": ["AZURE_ENDPOINT", "AZURE_STORAGE_ENDPOINT", "AZURE_STORAGE_USE_EMULATOR"],
    "gs://b/k": ["GOOGLE_BASE_URL"],
}
LOOK_ALIKES = [
    "AWS_STS_REGIONAL_ENDPOINTS",
    "AWS_ENDPOINT_URL_STS",
    "AWS_ENDPOINT_URL_DYNAMODB",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT",
    "AWS_METADATA_ENDPOINT",
    "AWS_USE_FIPS_ENDPOINT",
    "AZURE_OPENAI_ENDPOINT",
    "AZURE_MSI_ENDPOINT",
    "GOOGLE_GEMINI_BASE_URL",
]


@pytest.mark.parametrize("url", ENDPOINTS)
def test_only_the_storage_s_own_endpoint_counts(monkeypatch, url):
    """A shard that lacks the caller's endpoint stays away from the bucket. No request is made."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    for name in [*LOOK_ALIKES, *(name for names in ENDPOINTS.values() for name in names)]:
        with monkeypatch.context() as patch:
            patch.setenv(name, "true")
            assert location_of(url).settings.own_endpoint == (name in ENDPOINTS[url]), name


@pytest.mark.parametrize("name", ["AWS_PROXY_HOST", "AZURE_PROXY_URL", "GOOGLE_PROXY_URL"])
def test_a_proxy_for_something_else_is_not_used(s3, monkeypatch, name):
    monkeypatch.setenv("PMT_URL_TIMEOUT", "5")
    monkeypatch.setenv(name, unused_endpoint())
    pmt.save(s3, Model(), extra=1)
    assert pmt.load(s3, Model()) == 1
