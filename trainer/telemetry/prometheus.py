"""The Prometheus endpoint: the last step's metrics, in base units."""

import json
import logging
import re
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

from prometheus_client import CollectorRegistry, Histogram, Metric, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from trainer.config.schema import Trainer
from trainer.errors import InputError, RunError
from trainer.units import GIB

logger = logging.getLogger(__name__)

#: Name, help, the factor to base units, and the metrics that feed it. Named groups become labels.
_GAUGES = (
    ("step", "The last finished step.", 1, r"training/global_step"),
    ("step_seconds", "Wall time of the last step.", 1, r"timing_s/step"),
    ("phase_seconds", "Time in each part of the last step.", 1, r"timing_s/(?!step$)(?P<phase>.+)"),
    ("throughput_tokens_per_second", "Prompt and response tokens per second per GPU.", 1, r"perf/throughput"),
    ("mfu_ratio", "Model FLOPs utilisation of an update.", 1, r"perf/mfu/(?P<role>.+)"),
    ("gpu_utilization_ratio", "Mean GPU utilisation over the last step.", 1, r"perf/gpu_utilization"),
    ("memory_bytes", "Peak and required memory.", GIB, r"memory_gib/(?P<kind>peak|need)/(?P<phase>.+)"),
    ("host_memory_bytes", "Resident size of the fullest rank.", GIB, r"perf/cpu_memory_used_gb"),
    ("allocator_retries", "Cache flushes by torch's allocator.", 1, r"perf/allocator_retries"),
    (
        "communication_ratio",
        "The share of a phase in which a collective ran, and the part of that which compute hid.",
        1,
        r"communication/(?P<kind>share|hidden)/(?P<phase>.+)",
    ),
    ("kv_cache_use_ratio", "Peak use of the fullest engine's KV cache.", 1, r"rollout/kv_cache_peak_use"),
    ("preemptions", "Sequences that the engines preempted in the last step.", 1, r"rollout/preemptions"),
    ("kl", "KL divergence, by verl's name for it.", 1, r"actor/(?P<kind>ppo_kl|kl_loss|reward_kl_penalty)"),
    ("grad_norm", "Gradient norm before clipping.", 1, r"(?P<role>actor|critic)/grad_norm"),
    ("score", "Mean score of the batch.", 1, r"critic/score/mean"),
    ("entropy", "Mean entropy of the policy.", 1, r"actor/entropy"),
    ("response_length_tokens", "Mean response length.", 1, r"response_length/mean"),
    ("alert_threshold", "The job's trainer.alerts settings.", 1, r"alerts/(?P<alert>.+)"),
)
_LATENCY_BUCKETS = tuple(2 ** (power / 2) for power in range(-6, 23))  # 0.125 s to 34 min


class PrometheusEndpoint(Collector):
    """Serves ``/metrics``, and names its address in ``prometheus.json`` for file-based discovery."""

    def __init__(self, settings: Trainer) -> None:
        self._run = {"project": settings.project_name, "experiment": settings.experiment_name}
        self._thresholds = {f"alerts/{name}": value for name, value in settings.alerts}
        self._latest = self._thresholds
        registry = CollectorRegistry()
        registry.register(self)
        self._latency = Histogram(
            "trainer_rollout_latency_seconds",
            "Time to generate a batch's responses.",
            list(self._run),
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        ).labels(**self._run)
        host, port = settings.prometheus.host, settings.prometheus.port
        try:
            self._server, _ = start_http_server(port, host, registry)
        except (OSError, OverflowError) as error:
            raise InputError(
                f"Cannot listen on {host}:{port}: {error}. Change trainer.prometheus.host or "
                "trainer.prometheus.port (0 takes any free port)."
            ) from error
        self._targets = Path(settings.default_local_dir).expanduser() / "prometheus.json"
        self._announce(host)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._latest = {**self._thresholds, "training/global_step": step, **metrics}
        if "timing_s/gen" in metrics:
            self._latency.observe(metrics["timing_s/gen"])

    def collect(self) -> Iterator[Metric]:
        latest = self._latest  # one step's, whatever the training thread does meanwhile
        for name, description, factor, pattern in _GAUGES:
            family = GaugeMetricFamily(f"trainer_{name}", description)
            for key, value in latest.items():
                if match := re.fullmatch(pattern, key):
                    family.add_sample(family.name, self._run | match.groupdict(), value * factor)
            if family.samples:
                yield family

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._targets.unlink(missing_ok=True)

    def _announce(self, host: str) -> None:
        if host in ("0.0.0.0", "::"):
            host = socket.gethostname()
        address = f"{f'[{host}]' if ':' in host else host}:{self._server.server_port}"
        try:
            self._targets.write_text(json.dumps([{"targets": [address]}]))
        except OSError as error:
            self.close()
            raise RunError(f"Cannot write {self._targets}: {error.strerror}.") from error
        logger.info("Prometheus metrics are at http://%s/metrics", address)
