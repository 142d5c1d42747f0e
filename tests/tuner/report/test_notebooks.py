from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import report_studies as made
from tests.support.modelled_studies import detailed
from tests.support.stored_studies import RELEASED
from tuner.storage.files import save_study

NOTEBOOKS = Path(__file__).parents[3] / "notebooks"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["read_a_study", "compare_two_studies"])
def test_the_notebook_runs_as_shipped(name, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(NOTEBOOKS.parent))
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": NOTEBOOKS}}).execute()
    shown = [output.data for cell in notebook.cells for output in cell.get("outputs", []) if "data" in output]
    assert any("update_actor" in data.get("text/html", "") for data in shown)
    assert any("application/vnd.plotly.v1+json" in data for data in shown)


def run_cells(name, **names):
    """The variables that a notebook's code leaves, with these in place of its first cell."""
    cells = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4).cells
    for source in [cell.source for cell in cells if cell.cell_type == "code"][1:]:
        exec(source, names)
    return names


def test_the_first_notebook_shows_what_a_current_study_adds(tmp_path, monkeypatch):
    study, shown = detailed()[0], []
    save_study(tmp_path, study)
    monkeypatch.setattr("plotly.graph_objects.Figure.show", lambda figure: shown.append(figure))
    run_cells("read_a_study", STUDY=tmp_path)
    [running, _] = shown[0].data
    assert list(running.y) == [state.running for state in study.trials[1].phases["gen"].generation.timeline]


def test_a_trial_that_failed_its_check_does_not_count_as_fitting():
    folder = RELEASED / "ppo-7b-40g"
    read = run_cells("read_a_study", STUDY=folder)
    assert sorted(read["fitting"].index) == [1, 4, 6]
    assert list(read["trials"].loc[3, ["status", "failed_phase"]]) == ["oom", "update_actor"]
    best = run_cells("compare_two_studies", STUDIES={"one": folder})["curves"]["throughput"]
    assert best[3] == best[1] < read["trials"]["throughput"][3]


def test_the_first_notebook_reads_a_study_in_which_no_phase_ended(tmp_path):
    study = made.nothing_fits()
    assert not any(trial.phases for trial in study.trials)
    save_study(tmp_path, study)
    assert run_cells("read_a_study", STUDY=tmp_path)["fitting"].empty
