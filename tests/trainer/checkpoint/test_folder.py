"""Which checkpoints a run's folder resumes, keeps and sets aside."""

import shutil
import sys
from pathlib import Path

import pytest

from trainer.checkpoint.contents import LATEST
from trainer.checkpoint.folder import Manifest, RunFolder
from trainer.config.schema import Config
from trainer.errors import InputError, RunError

RELEASED = Path(__file__).parents[2] / "tuner/run/sample_run/global_step_1"
NOTES = {"notes.txt", "actor/eval/scores.json", "actor/huggingface/README.md", "actor/huggingface/model.gguf"}


@pytest.fixture
def open_folder(tmp_path):
    held = []

    def opened(**settings):
        """As a new run would, after the last one has ended."""
        while held:
            held.pop().close()
        values = {"default_local_dir": str(tmp_path)} | settings
        config = Config().with_values({f"trainer.{key}": value for key, value in values.items()})
        held.append(RunFolder(config))
        return held[0]

    yield opened
    held.pop().close()


def save(folder, *steps, resumable=True, recovery=False):
    for step in steps:
        partial = folder.begin_save(step)
        for name in ("actor/huggingface/config.json", *["actor/__0_0.distcp"] * resumable):
            write(partial / name, "saved")
        manifest = Manifest(step=step, kl_coef=0, progress={}, identity={}, recovery=recovery)
        folder.publish(partial, manifest if resumable else None)


def write(file, text="the user's"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def files_in(path):
    return {str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()}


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


def test_a_second_run_in_the_folder_is_refused(open_folder, tmp_path):
    open_folder()
    with pytest.raises(InputError, match="Another run uses"):
        RunFolder(Config().with_values({"trainer.default_local_dir": str(tmp_path)}))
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


def test_the_recovery_checkpoint_is_renewed_and_does_not_count_against_the_users(open_folder, tmp_path):
    folder = open_folder(max_actor_ckpt_to_keep=2)
    save(folder, 10, 20)
    save(folder, 21, 22, recovery=True)
    assert steps_in(tmp_path) == [10, 20, 22]
    assert folder.to_resume({}) == tmp_path / "global_step_22"
    save(folder, 30)
    assert steps_in(tmp_path) == [20, 30]


@pytest.mark.parametrize("scheduled", [(), (2,)])
def test_the_recovery_checkpoint_ends_with_its_run(open_folder, tmp_path, scheduled):
    save(folder := open_folder(), *scheduled)
    save(folder, 3, recovery=True)
    save(folder, 5, resumable=False)
    folder.drop_recovery(5)
    assert steps_in(tmp_path) == [*scheduled, 5]
    assert [file.read_text() for file in tmp_path.glob(LATEST)] == list(map(str, scheduled))


def test_a_recovery_checkpoint_leaves_room_for_the_runs_next_save(open_folder, tmp_path):
    folder, free = open_folder(), shutil.disk_usage(tmp_path).free
    folder.check_space_for_recovery(int(0.6 * free), int(0.2 * free))
    with pytest.raises(RunError, match="keeping a recovery checkpoint needs"):
        folder.check_space_for_recovery(int(0.6 * free), int(0.6 * free))


def test_a_checkpoint_that_was_replaced_points_to_the_later_one(open_folder, tmp_path):
    save(open_folder(), 1, 2, recovery=True)
    folder = open_folder(resume_mode="resume_path", resume_from_path=str(tmp_path / "global_step_1"))
    with pytest.raises(InputError, match=r"global_step_2, add: trainer\.resume_mode=auto"):
        folder.to_resume({})


@pytest.mark.parametrize("kind", ["scheduled", "recovery", "released"])
def test_notes_outlive_the_checkpoint_that_holds_them(open_folder, tmp_path, kind):
    folder, old = open_folder(max_actor_ckpt_to_keep=1), tmp_path / "global_step_1"
    if kind == "released":
        shutil.copytree(RELEASED, old)
        write(old / "actor/huggingface/model-00001.safetensors")
    else:
        save(folder, 1, recovery=kind == "recovery")
    for name in NOTES:
        write(old / name)
    save(folder, 2, 3)
    assert (files_in(old), steps_in(tmp_path)) == (NOTES, [1, 3])
    assert begin(open_folder()) == tmp_path / "global_step_3"
    assert files_in(old) == NOTES


def test_rotation_spares_edited_files_and_the_users_copies_and_links(open_folder, tmp_path):
    save(open_folder(default_local_dir=str(tmp_path / "disk")), 1)
    (tmp_path / "global_step_1").symlink_to(tmp_path / "disk/global_step_1")
    save(folder := open_folder(max_actor_ckpt_to_keep=1), 3)
    whole = files_in(shutil.copytree(tmp_path / "global_step_3", tmp_path / "global_step_2"))
    write(tmp_path / "global_step_3/actor/huggingface/config.json", "edited by the user")
    save(folder, 4)
    assert files_in(tmp_path / "disk/global_step_1") == files_in(tmp_path / "global_step_2") == whole
    assert files_in(tmp_path / "global_step_3") == {"actor/huggingface/config.json"}


def test_a_removal_that_a_kill_interrupted_is_finished(open_folder, tmp_path, monkeypatch):
    save(folder := open_folder(max_actor_ckpt_to_keep=1), 1)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("trainer.checkpoint.contents.remove", lambda *_, **__: sys.exit())
        save(folder, 2)
    open_folder()
    assert steps_in(tmp_path) == [2]


def test_only_a_runs_own_unfinished_saves_are_cleared(open_folder, tmp_path):
    users = {"global_step_best.partial/actor/__0_0.distcp", "global_step_2.partial/notes.txt", ".lock"}
    for name in (*users, "global_step_1.partial/actor/__0_0.distcp"):
        write(tmp_path / name)
    save(open_folder(), 2)
    assert not (tmp_path / "global_step_1.partial").exists()
    assert {(tmp_path / name).read_text() for name in users} == {"the user's"}
    assert "notes.txt" not in files_in(tmp_path / "global_step_2")


@pytest.mark.parametrize("name", [LATEST, "prometheus.json", "global_step_2", "global_step_2/notes.txt"])
def test_a_users_file_that_is_in_the_way_is_moved_aside(open_folder, tmp_path, name):
    folder = open_folder(**{"prometheus.enable": True})
    write(tmp_path / name)
    save(folder, 2)
    assert (tmp_path / "previous_1" / name).read_text() == "the user's"
    assert folder.to_resume({}) == tmp_path / "global_step_2"
