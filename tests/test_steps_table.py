from benchmarks.steps import table


def test_the_table_leaves_the_warm_up_out_and_says_what_was_not_measured():
    def steps(*seconds):
        return [{"timing_s/step": each, "perf/gpu_utilization": 0.9} for each in seconds]

    runs = {"ppo-1.5b-best": steps(90, 10, 12), "ppo-1.5b-verl": steps(300, 33, 33)}
    assert "3.00" not in table(runs, {name: f"the machine of {name}" for name in runs})
    rows = table(runs, dict.fromkeys(runs, "one machine")).splitlines()
    assert [row.split(" | ")[1] for row in rows if "step of `ppo-1.5b`" in row] == [
        "3.00 (33.00 s against 11.00 s)",
        "not measured",
        "90%",
    ]
