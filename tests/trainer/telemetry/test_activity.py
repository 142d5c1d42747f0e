from itertools import count, pairwise

from trainer.telemetry import activity
from trainer.telemetry.activity import MAX_SAMPLES, ActivityRecorder


def test_a_long_generation_keeps_even_samples_its_end_and_its_exact_peak(monkeypatch):
    monkeypatch.setattr(activity, "time", type("Clock", (), {"perf_counter": count().__next__}))
    recorder, steps = ActivityRecorder(), 20_000
    recorder.cache_tokens = 1000
    for step in range(steps):
        recorder.note(steps - step, 0, 900 if step == 12_345 else 100, preempted=step % 1000 == 1)
    found = recorder.take()
    assert MAX_SAMPLES / 2 <= len(found.samples) <= MAX_SAMPLES
    assert (found.samples[0].running, found.samples[-1].running) == (steps, 1)
    assert max(b.seconds - a.seconds for a, b in pairwise(found.samples)) < steps / 50
    assert (found.peak_cache_use, found.preemptions, found.samples[-1].preemptions) == (0.9, 20, 20)
    assert recorder.take() == activity.EngineActivity(cache_tokens=1000)
