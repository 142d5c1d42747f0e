import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml

from tests.support import nvml, report_studies
from tests.support.jobs import job_from_text, own_job
from trainer.config.keys import FIELDS
from trainer.config.load import load_job
from trainer.config.rehearsal import Lengths
from trainer.errors import InputError, RunError
from tuner.cli import config as config_command
from tuner.cli.job import rehearsal_from, resolve_job
from tuner.cli.main import EXAMPLES, build_app, main
from tuner.storage.files import save_study

ROOT = Path(__file__).parents[3]
JOB = {"--model", "--gpus", "--device"}
MEASURING = {"--weights", "--emulate", "--gpu-memory"}


@pytest.fixture
def tuner(monkeypatch, capsys):
    """Run the command in this process, and return its status, stdout and stderr."""
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["tuner", *map(str, args)])
        with pytest.raises(SystemExit) as end:
            main()
        return (end.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def install(gpus, vllm=True):
        nvml.install_node(monkeypatch, tmp_path, gpus)
        monkeypatch.setattr("trainer.rollout.settings.find_spec", lambda name: vllm)

    return install


def test_hydras_flags_may_stand_anywhere_among_the_arguments(tuner, tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [ppo_trainer, _self_]\ntrainer: {seed: 7, save_freq: 1}")
    status, out, _ = tuner(
        "config", f"-cp={tmp_path}", "trainer.save_freq=2", "--config-name", "mine", "--gpus", 4
    )
    settings = yaml.safe_load(out)["trainer"]
    assert (status, settings["seed"], settings["save_freq"], settings["n_gpus_per_node"]) == (0, 7, 2, 4)


def test_every_command_states_its_nodes_and_gpus(tuner):
    for command in (["config"], ["plan", "--gpu-memory", 79]):
        _, _, err = tuner(*command, "--gpus", 16)
        assert "1 node of 16 GPUs" in err and "--gpus 8 trainer.nnodes=2" in err
    _, _, err = tuner("config", "--gpus", 8, "trainer.nnodes=2")
    assert "2 nodes of 8 GPUs." in err and "trainer.nnodes=" not in err


def test_the_public_commands_and_flags():
    commands = typer.main.get_command(build_app()).commands
    flags = {
        name: {flag for param in command.params for flag in param.opts if flag.startswith("--")}
        for name, command in commands.items()
    }
    node = {"--host-memory", "--link-speed", "--network-speed"}
    assert flags == {
        "search": JOB | MEASURING | node | {"--space", "--sampler", "--trials", "--budget", "--out"},
        "train": JOB | MEASURING | {"--lengths"},
        "plan": JOB | node | {"--gpu-memory", "--gpu-name", "--json"},
        "config": JOB,
        "export": {"--format", "--changed-only"},
        "report": set(),
    }


def test_the_public_config_keys():
    assert sorted(FIELDS) == Path(__file__).with_name("public_keys.txt").read_text().split()


@pytest.mark.parametrize("name", EXAMPLES)
def test_help_has_examples_with_real_flags(tuner, name):
    status, out, _ = tuner(name, "--help")
    usage, examples = out.split("Examples:")
    assert status == 0 and f"tuner {name} " in examples
    assert [flag for flag in re.findall(r"--[a-z-]+", examples) if flag not in usage] == []


def test_config_in_a_real_process_opens_nothing_and_imports_nothing_heavy(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "tuner", "config", "--model", "/no/such/model"]
    command += ["--gpus", "8", "data.train_files=/no/such.parquet", "trainer.use_v1=true"]
    command += ["trainer.project_name=café"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert yaml.safe_load(done.stdout)["trainer"]["n_gpus_per_node"] == 8
    assert "project_name: café" in done.stdout
    assert "no effect" in done.stderr
    assert re.findall(r"\| +(torch|transformers|optuna|pandas|plotly)$", done.stderr, re.MULTILINE) == []
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("config data.train_bach_size=1 rollout.n=0", "(?s)data.train_batch_size.*rollout.n=0"),
        ("config missing.yaml", "missing.yaml"),
        ("config --gpus 0", "--gpus"),
        ("config --device tpu", "--device"),
        ("config --config-name ppo", "--config-name"),
        ("train --gpu-memory nan", "--gpu-memory"),
        ("train --gpus 64", "(?s)--emulate.*tuner plan"),
        ("export nowhere", "not a study"),
        ("export nowhere --changed-only --format yaml", "--format verl"),
    ],
)
def test_bad_input_exits_2(tuner, args, words):
    status, out, err = tuner(*args.split())
    assert (status, out) == (2, "")
    assert re.search(words, err) and "Traceback" not in err


@pytest.mark.parametrize("failure", [RunError("stopped"), OSError(28, "No space left"), KeyboardInterrupt()])
def test_other_failures_exit_1(tuner, monkeypatch, failure):
    def fail(config):
        raise failure

    monkeypatch.setattr(config_command, "dump_config", fail)
    status, _, err = tuner("config")
    assert status == 1 and (str(failure) or "Interrupted") in err


def test_a_job_that_runs_needs_its_gpus(machine):
    machine(gpus=1)
    with pytest.raises(InputError, match="asks for 8 GPUs"):
        resolve_job([], None, 8, None)
    assert resolve_job([], None, 8, None, emulate=True).config.world_size == 8
    assert resolve_job([], None, 8, "cpu").config.world_size == 8
    machine(gpus=0)
    with pytest.raises(InputError, match="--device cpu"):
        resolve_job([], None, 8, None, emulate=True)
    assert resolve_job([], None, None, None).config.trainer.device == "cpu"
    assert resolve_job([], None, None, None, runs=False, assume_gpu=True).config.trainer.device == "cuda"


@pytest.mark.parametrize(("vllm", "engine"), [(True, "vllm"), (False, "hf")])
def test_a_gpu_without_vllm_says_which_engine_runs(machine, capsys, vllm, engine):
    machine(gpus=2, vllm=vllm)
    assert resolve_job([], None, None, None).config.actor_rollout_ref.rollout.name == engine
    assert ("gpu_memory_utilization is not being tuned" in capsys.readouterr().err) != vllm


def test_an_engine_argument_from_an_unset_variable_is_refused_before_any_rank_starts(machine, monkeypatch):
    machine(gpus=1)
    monkeypatch.delenv("HUB_TOKEN", raising=False)
    with pytest.raises(InputError, match="HUB_TOKEN"):
        resolve_job(["+rollout.engine_kwargs.vllm.hf_token=${oc.env:HUB_TOKEN}"], None, None, None)


def test_forced_lengths(tmp_path):
    config = own_job("data.train_batch_size=3", "rollout.n=2").config
    assert not rehearsal_from("real", False, None, None, config).active
    assert rehearsal_from(None, False, None, "max", config).lengths.responses == (512,) * 6
    with pytest.raises(InputError, match="study's folder"):
        rehearsal_from(None, False, None, str(tmp_path), config)
    (tmp_path / "lengths.json").write_text(Lengths.typical(config).model_dump_json())
    assert rehearsal_from(None, False, None, str(tmp_path), config).lengths == Lengths.typical(config)
    for key in ("data.train_batch_size", "data.max_response_length"):
        with pytest.raises(InputError, match=key):
            rehearsal_from(None, False, None, str(tmp_path), config.with_values({key: 2}))
    (tmp_path / "lengths.json").write_text("{")
    with pytest.raises(InputError, match=r"lengths\.json"):
        rehearsal_from(None, False, None, str(tmp_path), config)


def test_export_as_yaml(tuner, tmp_path):
    study = report_studies.finished()
    study.job = own_job("algorithm.use_kl_in_reward=true").config
    save_study(tmp_path, study)
    status, out, _ = tuner("export", tmp_path)
    assert status == 0 and job_from_text(tmp_path, out).config == study.best_config != study.job


def test_export_for_verl_survives_a_real_shell(tuner, tmp_path):
    study = report_studies.finished()
    name, share = 'it\'s "$(a)"; `b` *', "actor_rollout_ref.model.gradient_checkpointing_share"
    study.job = study.job.with_values({"trainer.experiment_name": name, "data.train_files": ["a b", "c"]})
    study.space = study.space.model_copy(update={"values": study.space.values | {share: [0.5, 1.0]}})
    save_study(tmp_path, study)
    status, out, err = tuner("export", tmp_path, "--format", "verl")
    assert status == 0 and share in err and "memory use is estimated" in err
    echo = shlex.join([sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"])
    overrides = json.loads(subprocess.check_output(["sh", "-c", f"{echo} {out}"], cwd=tmp_path))
    config = load_job(None, overrides).config
    assert (config.trainer.experiment_name, config.data.train_files) == (name, ("a b", "c"))
    stated = {override.partition("=")[0] for override in overrides}
    assert share not in stated
    for key in [key for key in study.space.values if key not in err]:
        assert key in stated and config.value(key) == study.best_config.value(key)


def test_changed_only_implies_verl_and_prints_nothing_for_a_study_that_keeps_the_job(tuner, tmp_path):
    save_study(tmp_path, report_studies.finished())
    status, out, _ = tuner("export", tmp_path, "--changed-only")
    # The study's 0.8 leaves no room for verl's engine server.
    assert status == 0 and f"{report_studies.ENGINE}=0.75" in out.split() and "model.path" not in out
    assert tuner("export", tmp_path, "--changed-only", "--format", "verl")[1] == out
    save_study(tmp_path, report_studies.finished("keep"))
    status, out, err = tuner("export", tmp_path, "--changed-only")
    assert (status, out) == (0, "") and "Keep your script" in err


@pytest.mark.parametrize(
    ("study", "words"),
    [(report_studies.unfinished, "has not finished"), (report_studies.nothing_fits, "Nothing fits")],
)
def test_a_study_with_no_winner_exports_nothing(tuner, tmp_path, study, words):
    save_study(tmp_path, study())
    status, out, err = tuner("export", tmp_path)
    assert (status, out) == (2, "") and words in err
