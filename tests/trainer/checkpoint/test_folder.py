"""Which checkpoints a run's folder resumes, keeps and sets aside."""

import shutil

import pytest

from trainer.checkpoint.folder import LATEST, Manifest, RunFolder
from trainer.config.schema import Config
from trainer.errors import InputError


@pytest.fixture
def open_folder(tmp_path):
    def opened(**settings):
        values = {"default_local_dir": str(tmp_path)} | settings
        return RunFolder(Config().with_values({f"trainer.{key}": value for key, value in values.items()}))

    return opened


def save(folder, *steps, resumable=True):
    for step in steps:
        (partial := folder.path / f"global_step_{step}.partial").mkdir()
        manifest = Manifest(step=step, kl_coef=0, progress={}, identity={})
        folder.publish(partial, manifest if resumable else None)


def begin(folder):
    """What a run that saves does before its first step."""
    checkpoint = folder.to_resume({})
    if saves := folder.superseded(checkpoint):
        folder.set_aside(saves)
    return checkpoint


def steps_in(path):
    return sorted(int(each.name.removeprefix("global_step_")) for each in path.glob("global_step_*"))


def test_resuming_the_latest_checkpoint_moves_nothing(open_folder, tmp_path):
    save(open_folder(), 2, 10)
    assert begin(open_folder()) == tmp_path / "global_step_10"
    assert steps_in(tmp_path) == [2, 10]
    assert not list(tmp_path.glob("previous_*"))


def test_a_second_run_in_the_folder_is_refused(open_folder):
    first = open_folder()
    with pytest.raises(InputError, match="Another run uses"):
        open_folder()
    del first
    open_folder()


@pytest.mark.parametrize(
    ("keep", "held", "coming", "warns"),
    [(None, 0, 2, False), (None, 0, 3, True), (1, 0, 9, False), (2, 0, 9, True), (2, 1, 9, False)],
)
def test_a_disk_that_holds_two_more_checkpoints(open_folder, tmp_path, caplog, keep, held, coming, warns):
    folder = open_folder(max_actor_ckpt_to_keep=keep)
    save(folder, *range(1, held + 1))
    folder.warn_if_it_will_fill(int(shutil.disk_usage(tmp_path).free / 2.5), coming)
    assert ("will stop when the disk is full" in caplog.text) == warns


def test_a_finished_runs_model_outlives_every_rerun(open_folder, tmp_path):
    for attempt in range(3):
        assert begin(open_folder()) is None
        save(open_folder(), 5, resumable=False)
        (tmp_path / "global_step_5/mark").write_text(str(attempt))
        (tmp_path / "metrics.jsonl").write_text(str(attempt))
    for name in ("global_step_5/mark", "metrics.jsonl"):
        assert [(tmp_path / place / name).read_text() for place in ("previous_1", "previous_2", "")] == list(
            "012"
        )


def test_a_fresh_start_neither_prunes_nor_later_resumes_the_earlier_runs_checkpoints(open_folder, tmp_path):
    save(open_folder(), 1, 8)
    assert begin(open_folder(resume_mode="disable")) is None
    assert open_folder().to_resume({}) is None
    save(open_folder(max_actor_ckpt_to_keep=1), 2, 4)
    assert (steps_in(tmp_path), steps_in(tmp_path / "previous_1")) == ([4], [1, 8])
    assert (tmp_path / LATEST).read_text() == "4"


def test_going_back_to_an_early_checkpoint_sets_the_later_ones_aside(open_folder, tmp_path):
    save(open_folder(), 2, 4, 6)
    early = tmp_path / "global_step_4"
    assert begin(open_folder(resume_mode="resume_path", resume_from_path=str(early))) == early
    assert (steps_in(tmp_path), steps_in(tmp_path / "previous_1")) == ([2, 4], [6])
    assert open_folder().to_resume({}) == early


def test_a_checkpoint_from_elsewhere_sets_all_of_this_folders_aside(open_folder, tmp_path):
    save(open_folder(), 2, 6)
    save(open_folder(default_local_dir=str(tmp_path / "other")), 4)
    begin(open_folder(resume_mode="resume_path", resume_from_path=str(tmp_path / "other/global_step_4")))
    assert (steps_in(tmp_path), steps_in(tmp_path / "previous_1")) == ([], [2, 6])
