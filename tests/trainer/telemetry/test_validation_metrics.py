from trainer.telemetry.validation_metrics import validation_metrics


def test_means_are_over_the_results_that_have_the_value_but_a_missing_accuracy_is_wrong():
    responses = [
        *({"reward": 1, "acc": 1, "steps": 2}, {"reward": -1, "acc": 0, "steps": 4}),
        *({"reward": -1, "steps": 9}, {"reward": -1, "steps": "many"}),
        *({"reward": 0.5}, {"reward": 0.25}),
    ]
    means = {"sums/reward": -0.5, "sums/acc": 0.25, "sums/steps": 6, "essays/reward": 0.375}
    metrics = validation_metrics(["sums", "sums", "essays"], responses, "val-before")
    assert {key: value for key, value in metrics.items() if "mean@" in key} == {
        f"val-before/{name}/mean@2": mean for name, mean in means.items()
    }
    assert not [key for key in metrics if "maj@" in key]


def test_the_sections_are_verls_and_the_mean_reward_is_always_core():
    voted = [{"reward": index % 2, "acc": index % 2, "pred": str(index % 2)} for index in range(4)]
    metrics = validation_metrics(["aime", "essays"], [*voted, *[{"reward": 1}] * 4], "val-core")
    assert {key.removeprefix("val-core/") for key in metrics if key.startswith("val-core/")} == {
        *("aime/acc/mean@4", "aime/reward/mean@4", "essays/reward/mean@4"),
        *(f"aime/acc/{kind}@4/{figure}" for kind in ("best", "maj") for figure in ("mean", "std")),
        *("essays/reward/best@4/mean", "essays/reward/best@4/std"),
    }
    lesser = ("reward/mean@4", "acc/std@4", "acc/worst@4/mean", "acc/best@2/mean", "reward/maj@4/mean")
    assert {f"val-aux/aime/{name}" for name in lesser} <= metrics.keys()
