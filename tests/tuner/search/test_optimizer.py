import itertools

import pytest

from tests.support.simulated_pool import stored_space
from tests.support.stored_studies import PUBLISHED, studies_in
from trainer.config.rehearsal import Lengths
from tuner.records import LENGTHS_FILE, load_study
from tuner.search.models import Models
from tuner.search.optimizer import LEAST_GAIN, Optimizer
from tuner.search.priors import Priors
from tuner.space.knobs import KEYS

RECOMPUTATION = [KEYS["update_actor", kind] for kind in ("checkpointing", "share")]
LIMIT = KEYS["update_actor", "limit"]


@pytest.mark.parametrize("folder", studies_in(PUBLISHED), ids=lambda folder: folder.name)
def test_the_update_is_tuned_as_well_as_by_trying_every_setting_from_wherever_it_starts(folder):
    study = load_study(folder)
    lengths = Lengths.model_validate_json((folder / LENGTHS_FILE).read_bytes())
    priors = Priors(stored_space(study), lengths, study.hardware)
    optimizer, grids = Optimizer(Models(priors, study.trials, [])), priors.parameters.grids

    def settings(*keys):
        for values in itertools.product(*(grids[key] for key in keys)):
            yield priors.space.canonical(study.best_trial.knobs | dict(zip(keys, values, strict=True)))

    least = min(map(optimizer.score, settings(*RECOMPUTATION, LIMIT)))
    found = [optimizer.score(optimizer.best(start, layouts=False)) for start in settings(*RECOMPUTATION)]
    assert max(found) < least + LEAST_GAIN * optimizer.step
