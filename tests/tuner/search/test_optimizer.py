import itertools

import pytest

from tests.support.simulated_pool import make_space, stored_space
from tests.support.stored_studies import PUBLISHED, studies_in
from trainer.config.rehearsal import Lengths
from tuner.records import LENGTHS_FILE, load_study
from tuner.search.models import Models
from tuner.search.optimizer import LEAST_GAIN, Optimizer
from tuner.search.priors import Priors
from tuner.space.knobs import KEYS

RECOMPUTATION = [KEYS["update_actor", kind] for kind in ("checkpointing", "share")]
LIMIT = KEYS["update_actor", "limit"]


def priors_of(folder):
    study = load_study(folder)
    lengths = Lengths.model_validate_json((folder / LENGTHS_FILE).read_bytes())
    return Priors(stored_space(study), lengths, study.hardware)


@pytest.mark.parametrize("folder", studies_in(PUBLISHED), ids=lambda folder: folder.name)
def test_the_update_is_tuned_as_well_as_by_trying_every_setting_from_wherever_it_starts(folder):
    study, priors = load_study(folder), priors_of(folder)
    optimizer, grids = Optimizer(Models(priors, study.trials, [])), priors.parameters.grids

    def settings(*keys):
        for values in itertools.product(*(grids[key] for key in keys)):
            yield priors.space.canonical(study.best_trial.knobs | dict(zip(keys, values, strict=True)))

    least = min(map(optimizer.score, settings(*RECOMPUTATION, LIMIT)))
    found = [optimizer.score(optimizer.best(start, layouts=False)) for start in settings(*RECOMPUTATION)]
    assert max(found) < least + LEAST_GAIN * optimizer.step


def test_an_estimate_does_not_depend_on_which_configs_were_estimated_before():
    priors, fresh = (priors_of(PUBLISHED / "ppo-7b-40g") for _ in range(2))
    own = priors.space.own
    priors.estimate("update_actor", own | {KEYS["gen", "enforce_eager"]: True})
    assert priors.estimate("update_actor", own) == fresh.estimate("update_actor", own)


def test_verls_memory_for_the_old_log_probs_follows_the_batching_of_the_update():
    space = make_space("script-qwen2-7b", space="verl")  # the job has fixed sizes, and the space does not
    hardware = load_study(PUBLISHED / "ppo-7b-40g").hardware
    priors = Priors(space, Lengths.typical(space.job), hardware)
    knobs = space.start | {KEYS["old_log_prob", "limit"]: 131072}
    excess = priors.verl.required_gib(space.config(knobs), "old_log_prob") - hardware.usable_gib
    assert priors.estimate("old_log_prob", knobs).verl_excess_gib == pytest.approx(max(0, excess))
