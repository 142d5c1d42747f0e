from tests.support.simulated_pool import stored_space
from tests.support.stored_studies import PUBLISHED
from tuner.records import load_study
from tuner.report.forecast import load_lengths
from tuner.search.explanation import reason_for
from tuner.search.models import Models
from tuner.search.priors import Priors
from tuner.search.selection import Selection
from tuner.space.knobs import KEYS


def test_in_a_winner_that_barely_fits_only_a_change_that_saves_memory_is_required():
    folder = PUBLISHED / "script-qwen2-7b"
    study = load_study(folder)
    lengths = load_lengths(folder, study)
    selection = Selection(Models(Priors(stored_space(study), lengths, study.hardware), study.trials, []))
    reasons = {key: reason_for(selection, study.result.knobs, key) for key in study.result.reasons}
    assert reasons[KEYS["actor", "optimizer_offload"]].saved_gib == 0
    assert [key for key, why in reasons.items() if why.required] == [KEYS["gen", "gpu_memory_utilization"]]
