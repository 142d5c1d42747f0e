from pathlib import Path

from benchmarks.reference import Run, column
from tests.support.simulated_pool import SimulatedPool, make_space, search

JOB = Path(__file__).parents[3] / "benchmarks/jobs/ppo-7b-40g.yaml"


def test_a_baseline_that_does_not_fit_gets_the_least_offload_that_runs(tmp_path):
    space = make_space("ppo-7b-40g")
    study = search(tmp_path, space, SimulatedPool(space, card_gib=40))
    run = Run(JOB, tmp_path, 52, SimulatedPool(space, card_gib=52))
    run.baselines()
    run.longest()
    *running, failed = run.figures.offloaded
    assert running and run.figures.offloaded[failed].status == "oom"
    cells = dict(column(study, run.figures))
    assert cells["÷ hand-tuned"].endswith(f"(with {failed + 1} offloads)")
    assert cells["A step at maximum lengths"].startswith("runs, in")
