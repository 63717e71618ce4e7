"""The environment variables that configure a URL's service, by the names that obstore reads."""

import os
from urllib.parse import urlsplit

# For each service's prefix, the variables that replace the address of its storage. Others look
# alike, such as AWS_ENDPOINT_URL_STS and AZURE_MSI_ENDPOINT, but are about credentials.
_ENDPOINTS = {
    "AWS_": {"endpoint", "endpoint_url", "endpoint_url_s3"},
    "AZURE_": {"endpoint", "storage_endpoint"},
    "GOOGLE_": {"base_url"},
}
_HTTP_OPTIONS = {
    "allow_http",
    "allow_invalid_certificates",
    "proxy_url",
    "proxy_ca_certificate",
    "proxy_excludes",
}
_AZURE_SCHEMES = "az", "azure", "adl", "abfs", "abfss"
_AZURE_HOSTS = ".core.windows.net", ".fabric.microsoft.com"
_TRUE = "1", "true", "on", "yes", "y"


def variables() -> dict[str, str]:
    """The variables of all services."""
    return {k: v for k, v in os.environ.items() if k.startswith(tuple(_ENDPOINTS))}


def has_own_endpoint(url: str) -> bool:
    """Whether the environment names a server in place of the cloud's."""
    prefix = _prefix(url)
    settings = _settings(prefix)
    emulated = prefix == "AZURE_" and settings.get("storage_use_emulator", "").lower() in _TRUE
    return emulated or any(map(settings.get, _ENDPOINTS[prefix]))


def http_options(url: str) -> dict[str, str]:
    """The options of the HTTP client. AWS_ALLOW_HTTP is the default for every service."""
    options = {"allow_http": os.environ.get("AWS_ALLOW_HTTP", "false")} | _settings(_prefix(url))
    return {name: value for name, value in options.items() if name in _HTTP_OPTIONS}


def _prefix(url: str) -> str:
    parts = urlsplit(url)
    on_web = parts.scheme in ("http", "https")
    if parts.scheme in _AZURE_SCHEMES or (on_web and parts.netloc.endswith(_AZURE_HOSTS)):
        return "AZURE_"
    return "GOOGLE_" if parts.scheme == "gs" else "AWS_"


def _settings(prefix: str) -> dict[str, str]:
    found = variables().items()
    return {name.removeprefix(prefix).lower(): v for name, v in found if name.startswith(prefix)}
