"""What `/metrics` gives Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pmt.server.follower import Follower

_SECONDS = [step * 10.0**power for power in range(-4, 1) for step in (2.5, 5, 10)]


class ServerMetrics(Collector):
    """Each app has a registry of its own, so that several can share a process."""

    def __init__(self, name: str, follower: Follower) -> None:
        self._name, self._follower = name, follower
        self.registry = registry = CollectorRegistry()
        about = "Requests to score, by their HTTP status"
        self._requests = Counter("pmt_requests", about, ["model", "code"], registry=registry)
        about = "The time from a successful request's headers to its reply"
        self._seconds = Histogram(
            "pmt_request_seconds", about, ["model"], buckets=_SECONDS, registry=registry
        ).labels(name)
        about = "Requests that are being read, are waiting or are being scored"
        self.pending = Gauge("pmt_pending_requests", about, ["model"], registry=registry).labels(
            name
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def record(self, status: int, seconds: float) -> None:
        self._requests.labels(self._name, status).inc()
        if status == 200:
            self._seconds.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        follower, current = self._follower, self._follower.current
        about, labels = "The version being served", ["model", "version", "checksum"]
        version = GaugeMetricFamily("pmt_model_info", about, labels=labels)
        version.add_metric([self._name, current.version, current.model.checksum], 1)
        yield version
        for name, about, count in (
            ("pmt_updates", "Switches to another version", follower.updates),
            ("pmt_failed_loads", "Exports that could not be loaded", follower.failed_loads),
            ("pmt_failed_listings", "Looks that failed or found none", follower.failed_listings),
        ):
            counter = CounterMetricFamily(name, about, labels=["model"])
            counter.add_metric([self._name], count)
            yield counter
