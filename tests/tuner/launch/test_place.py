"""Finding a node's place. Slurm's variables are those under "Output environment variables" in srun(1)."""

import os

import pytest

from tests.support.trials import job
from trainer.config.rehearsal import Rehearsal
from trainer.errors import InputError
from tuner.cli.nodes import resolve_on_nodes
from tuner.launch.cluster import join_nodes
from tuner.launch.place import Place, find_place

BY_HAND = {"NODE_RANK": 1, "MASTER_ADDR": "head", "MASTER_PORT": 29500}
BATCH_SCRIPT = {"SLURM_JOB_ID": 4817263, "SLURM_JOB_NODELIST": "gpu[05-08]", "SLURM_NODEID": 0}
SRUN = BATCH_SCRIPT | {
    "SLURM_NODEID": 1,
    "SLURM_STEP_ID": 0,
    "SLURM_STEP_NODELIST": "gpu[07-08]",
    "SLURM_STEP_NUM_NODES": 2,
    "SLURM_STEP_NUM_TASKS": 2,
}


@pytest.fixture
def place(monkeypatch):
    def place(variables):
        for name in list(os.environ):
            if name.startswith(("SLURM_", "MASTER_", "NODE_RANK", "GROUP_RANK", "TORCHELASTIC_")):
                monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return find_place(2)

    return place


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu[07-08]", "gpu07"),
        ("gpu[9,11]", "gpu9"),
        ("a100-3,h100-[01-04,07]", "a100-3"),
        ("rack[1-2]-node[03,05],login", "rack1-node03"),
        ("ip-10-0-4-[17,201].ec2.internal", "ip-10-0-4-17.ec2.internal"),
    ],
)
def test_under_srun_the_master_is_the_steps_first_node(place, nodes, first):
    found = place(SRUN | {"SLURM_STEP_NODELIST": nodes})
    assert (found.index, found.host) == (1, first)


def test_the_nodes_of_a_step_share_a_port_that_neighbouring_steps_and_jobs_do_not(place):
    changes = ({}, {"SLURM_STEP_ID": 1}, {"SLURM_JOB_ID": 4817264})
    ports = [place(SRUN | change).port for change in changes]
    assert len(set(ports)) == 3 and all(1024 < port < 32768 for port in ports)
    assert place(SRUN | {"SLURM_NODEID": 0}).port == ports[0]


def test_the_users_variables_win(place):
    assert place(BY_HAND) == Place(1, 2, "head", 29500)
    assert place(SRUN | {"MASTER_ADDR": "head", "MASTER_PORT": 29500}) == Place(1, 2, "head", 29500)
    assert place(SRUN | BY_HAND | {"NODE_RANK": 0}).index == 0
    assert place(BY_HAND | {"TORCHELASTIC_RUN_ID": "none"}).port == 29501


def test_a_batch_script_or_a_step_of_one_node_leaves_the_placing_to_ray(place):
    assert place(BATCH_SCRIPT) is None
    assert place(SRUN | {"SLURM_NODEID": 0, "SLURM_STEP_NUM_NODES": 1, "SLURM_STEP_NUM_TASKS": 1}) is None


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (BY_HAND | {"NODE_RANK": 2}, r"This is node 2 \(NODE_RANK\), but trainer.nnodes is 2"),
        (BY_HAND | {"NODE_RANK": -1}, "NODE_RANK must be a whole number"),
        (BY_HAND | {"MASTER_PORT": 70000}, "MASTER_PORT is 70000"),
        (SRUN | {"SLURM_STEP_NUM_TASKS": 16}, "16 tasks on 2 nodes.*--ntasks-per-node=1"),
        (SRUN | {"SLURM_STEP_NUM_TASKS": 4, "SLURM_STEP_NUM_NODES": 4}, "4 tasks on 4 nodes.*--nodes=2"),
    ],
)
def test_a_place_that_cannot_work_is_refused(place, variables, words):
    with pytest.raises(InputError, match=words):
        place(variables)


def test_a_job_that_names_no_number_of_nodes_takes_sruns(place, capsys):
    def nodes(*overrides, emulate=False):
        return resolve_on_nodes(list(overrides), None, None, "cpu", emulate=emulate).config.trainer.nnodes

    place(SRUN)
    assert (nodes(), nodes(emulate=True), nodes("trainer.nnodes=1")) == (2, 1, 1)
    assert capsys.readouterr().err.count("each of srun's 2 nodes runs alone") == 1


def test_a_job_of_one_node_can_come_from_a_pipe(place):
    place({})
    output, entry = os.pipe()
    os.write(entry, b"trainer: {seed: 77}")
    os.close(entry)
    with os.fdopen(output):
        job = resolve_on_nodes([f"/dev/fd/{output}"], None, None, "cpu", emulate=False)
    assert job.config.trainer.seed == 77


def test_several_nodes_need_a_place_unless_they_are_emulated(place):
    place({})
    config = job(values={"trainer.nnodes": 2})
    with join_nodes("train", config, Rehearsal(emulate=True)) as cluster:
        assert cluster.place.peers == []
    with pytest.raises(InputError, match=r"MASTER_ADDR.*--emulate"), join_nodes("train", config, Rehearsal()):
        pass
