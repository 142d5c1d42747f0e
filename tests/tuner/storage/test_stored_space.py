"""A study resumes with the space that it stored, unless the user has asked for another."""

import shutil
from pathlib import Path

import pytest

from tests.support.simulated_pool import SimulatedPool, make_space, search
from trainer.config.rehearsal import Rehearsal
from trainer.errors import InputError
from trainer.specs.families import Shape
from trainer.specs.formats import FEATURES_OFF
from tuner.records import load_study
from tuner.space import definition
from tuner.space.grids import Listed
from tuner.space.knobs import GRIDS, KEYS
from tuner.space.ranges import Ranges
from tuner.space.space import Space
from tuner.storage.describe import new_study
from tuner.storage.files import save_study
from tuner.storage.folder import open_folder

SAMPLE = Path(__file__).parents[1] / "search/sample_study"
LIMIT, FRACTION, CHUNK = (KEYS["update_actor", kind] for kind in ("limit", "share", "chunk"))
OWN = {LIMIT: "{min: 4096}", FRACTION: "auto", CHUNK: "[512, 1024]"}


@pytest.fixture
def later_release(tmp_path, monkeypatch):
    """Changes an automatic grid, and takes a knob out of the shipped spaces and changes their headroom."""

    def upgrade():
        monkeypatch.setitem(GRIDS, FRACTION, Listed(0.125, 1.0))
        files = {name: tmp_path / "shipped" / file.name for name, file in definition.shipped_spaces().items()}
        (tmp_path / "shipped").mkdir()
        for name, file in definition.shipped_spaces().items():
            lines = [line for line in file.read_text().splitlines() if "ref.log_prob_max" not in line]
            kept = [line for line in lines if not line.startswith("headroom")]
            files[name].write_text("\n".join([*kept, "headroom: 9%"]))
        monkeypatch.setattr(definition, "shipped_spaces", lambda: files)

    return upgrade


def resume_sample(folder, space_name="default"):
    """The space as it is computed today, and the one that the sample study then goes on with."""
    old = load_study(SAMPLE)
    shapes = {role: Shape("llama", **sizes) for role, sizes in old.inputs.shapes.items()}
    space = Space(definition.load_definition(space_name), Ranges(old.job, shapes))
    new = new_study("sample", old.command, space, Rehearsal(random_weights=True), old.hardware)
    with open_folder(shutil.copytree(SAMPLE, folder), new, space, lambda: 0.0) as opened:
        assert opened.study.trials == old.trials
        return space.values, opened.space.values


def run(folder, knobs, trials=1, more=""):
    file = folder / "mine.yaml"
    file.write_text(more + "\nknobs:\n" + "".join(f"  {key}: {choice}\n" for key, choice in knobs.items()))
    space = make_space("grpo-7b", space=file)
    return search(folder, space, SimulatedPool(space), trials)


def forget_checksum(folder):
    """Leave the study as the first release wrote it."""
    study = load_study(folder)
    study.space.checksum = None
    save_study(folder, study)


def test_the_sample_study_resumes_with_its_stored_grid(tmp_path, later_release):
    stored = {key: tuple(values) for key, values in load_study(SAMPLE).space.values.items()}
    assert resume_sample(tmp_path / "today")[1] == stored
    later_release()
    computed, resumed = resume_sample(tmp_path / "later")
    assert computed[FRACTION] == (0.125, 1.0)
    assert KEYS["ref", "limit"] not in computed
    assert resumed == stored


def test_the_sample_study_is_refused_for_another_space(tmp_path):
    with pytest.raises(
        InputError, match=r"critic.ppo_micro_batch_size_per_gpu: \[1, 2, 4, 8\] there, none now"
    ):
        resume_sample(tmp_path / "sample", "quick")


@pytest.mark.parametrize("has_checksum", [True, False])
def test_later_trials_come_from_the_stored_grid(tmp_path, later_release, caplog, has_checksum):
    caplog.set_level("INFO")
    before = run(tmp_path, OWN, more="extends: quick")
    if not has_checksum:
        forget_checksum(tmp_path)
    later_release()
    study = run(tmp_path, OWN, trials=2, more="extends: quick\nrounds: 3")
    assert (study.space, study.hardware, len(study.trials)) == (before.space, before.hardware, 2)
    assert study.trials[1].knobs.keys() == before.space.values.keys()
    assert study.trials[1].knobs[FRACTION] in before.space.values[FRACTION]
    assert "keeps the values that it began with" in caplog.text


@pytest.fixture(scope="module")
def own_study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    run(folder, OWN)
    return folder


@pytest.mark.parametrize("has_checksum", [True, False])
@pytest.mark.parametrize(
    ("knobs", "more", "named"),
    [
        (OWN | {CHUNK: "[512, 4096]"}, "", CHUNK),
        (OWN | {LIMIT: "{min: 8192}"}, "", LIMIT),
        (OWN | {FRACTION: "keep"}, "", FRACTION),
        ({LIMIT: OWN[LIMIT], FRACTION: "auto"}, "", CHUNK),
        (OWN | {KEYS["ref", "limit"]: "auto"}, "", KEYS["ref", "limit"]),
        (OWN, "headroom: 8", "headroom: 3.95 GiB there, 8 GiB now"),
        (OWN, "response_length: {median: 99}", "response_length"),
    ],
)
def test_an_edited_space_file_is_refused(own_study, tmp_path, knobs, more, named, has_checksum):
    folder = shutil.copytree(own_study, tmp_path / "study")
    if not has_checksum:
        forget_checksum(folder)
    with pytest.raises(InputError, match=f"the space's {named}"):
        run(folder, knobs, more=more)


def test_a_list_that_became_auto_is_refused(own_study, tmp_path):
    with pytest.raises(InputError, match=f"the space's {CHUNK}"):
        run(shutil.copytree(own_study, tmp_path / "study"), OWN | {CHUNK: "auto"})


def test_a_feature_that_the_sample_study_lacks_counts_as_off(tmp_path, monkeypatch):
    key = "reward.max_concurrent_calls"  # the sample does not store it, and its default is 64
    monkeypatch.setitem(FEATURES_OFF, key, 64)
    resume_sample(tmp_path / "off")
    monkeypatch.setitem(FEATURES_OFF, key, 1)
    with pytest.raises(InputError, match=f"{key}: 1 there, 64 now"):
        resume_sample(tmp_path / "on")
