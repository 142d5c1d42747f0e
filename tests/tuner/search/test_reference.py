import shutil
from pathlib import Path

import pytest

from benchmarks.reference import Reference, ReferenceRun, column
from tests.support.simulated_pool import SimulatedPool, make_space, search
from trainer.config.load import dump_config
from tuner.estimate.time.results import CommunicationTime
from tuner.records import load_study

JOB = Path(__file__).parents[3] / "benchmarks/jobs/ppo-7b-40g.yaml"
GPU = "Simulated GPU"
SPACE = make_space("ppo-7b-40g")


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    search(folder, SPACE, SimulatedPool(SPACE, card_gib=40))
    return folder


@pytest.fixture
def folder(searched, tmp_path):
    return shutil.copytree(searched, tmp_path / "study")


def baselines(folder, gib, gpu=GPU, **options):
    pool = SimulatedPool(SPACE, card_gib=gib, **options)
    run = ReferenceRun(JOB, folder, gpu, gib, pool)
    run.baselines()
    run.save()
    return run, pool


def test_a_baseline_that_does_not_fit_gets_the_least_offload_that_runs(folder):
    run, _ = baselines(folder, 52)
    run.longest()
    *running, failed = run.figures.offloaded
    assert running and run.figures.offloaded[failed].status == "oom"
    cells = dict(column(load_study(folder), run.figures))
    assert cells["Speed-up over hand-tuned"].endswith(f"(with {failed + 1} offloads)")
    assert cells["The same with hand-tuned settings"].startswith("runs, and needs")
    assert cells["A step at maximum lengths"].startswith("runs, and needs")


def test_a_baseline_gives_up_prefetching_before_it_counts_as_out_of_memory(folder):
    prefetching = load_study(folder).best_config.with_values({"trainer.offload_prefetch": True})
    (folder / "best.yaml").write_text(dump_config(prefetching))
    run, _ = baselines(folder, 43)
    assert (run.figures.least_offload, run.figures.offload_prefetch) == (4, False)


def test_stopped_baselines_keep_what_they_measured(folder):
    requests = []

    def stop_at_the_third(request):
        requests.append(request)
        if len(requests) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        baselines(folder, 52, fault=stop_at_the_third)
    assert list(Reference.of(folder).offloaded) == [4]
    assert baselines(folder, 52)[1].requests[0] == requests[2]
    assert baselines(folder, 52)[1].requests == []


def test_times_from_two_gpus_are_never_compared(folder):
    study = load_study(folder)
    run, _ = baselines(folder, 54, gpu="Other GPU")
    run.figures.best.step_seconds = [run.figures.checklist.step_seconds[0] / 7]
    assert dict(column(study, run.figures))["Speed-up over the checklist"] == "7.00, both on an Other GPU"
    with pytest.raises(SystemExit, match=f"The search ran on an {GPU}"):
        run.rehearsal()
    with pytest.raises(SystemExit, match="An earlier baseline ran on an Other GPU"):
        baselines(folder, 54)


def test_a_rehearsal_is_compared_without_what_emulation_only_projects(folder):
    study = load_study(folder)
    gen, predicted = study.result.best.phases["gen"], study.result.predicted_step_seconds
    gen.communication = CommunicationTime(seconds=1.5, hidden_seconds=0.5, basis="projected")
    gen.wait_seconds = 0.25
    cells = dict(column(study, Reference(rehearsal=[{"step": (predicted - 1.25) / 1.02}])))
    assert cells["Predicted step against rehearsed"].endswith("+2.0%")
