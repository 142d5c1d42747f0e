"""Settings that verl's older releases and recipes state in another way, and not just under another name."""

from typing import Any

from trainer.config.correction import CORRECTION
from trainer.config.keys import ACTOR, FIELDS, REWARD_ARGUMENTS, nest
from trainer.config.reward_managers import MANAGER, MANAGER_SETTINGS, OVERLONG
from trainer.config.verl.spellings import RECIPE_OVERLONG

#: Each key's spelling and value, by its current name.
Named = dict[str, tuple[str, Any]]


def restate(named: Named) -> None:
    """Replace each older form by the keys that mean the same. One with a bad value stays, to be refused."""
    for rule in (_recipe_penalty, _token_level_loss, _null_clips, _batch_arguments):
        rule(named)
    for rule in (_ratio_cap, _flat_correction, _bypass, _shared_threshold):
        rule(named)


def _value(named: Named, key: str, default: Any = None) -> Any:
    return named[key][1] if key in named else default


def _offer(named: Named, values: dict[str, Any]) -> None:
    """Set the keys that the user left out or null."""
    named |= {key: (key, value) for key, value in values.items() if _value(named, key) is None}


def _recipe_penalty(named: Named) -> None:
    """DAPO's recipe selects its manager in a file of its own, which a script need not repeat."""
    if named.get(f"{OVERLONG}.enable") in [(f"{section}.enable", True) for section in RECIPE_OVERLONG]:
        _offer(named, {MANAGER: "dapo"})


def _token_level_loss(named: Named) -> None:
    """DAPO's first release chose between two ways to aggregate the loss with a switch."""
    if isinstance(_value(named, switch := f"{ACTOR}.use_token_level_loss"), bool):
        mode = "token-mean" if named.pop(switch)[1] else "seq-mean-token-mean"
        _offer(named, {f"{ACTOR}.loss_agg_mode": mode})


def _null_clips(named: Named) -> None:
    """A clip that is null follows ``clip_ratio``, as one that is left out does."""
    for key in (f"{ACTOR}.clip_ratio_low", f"{ACTOR}.clip_ratio_high"):
        if _value(named, key) is None:
            named.pop(key, None)


def _batch_arguments(named: Named) -> None:
    """The batch manager passes its own arguments on to the function, whose own ones win."""
    stated = _value(named, REWARD_ARGUMENTS) or {}
    own = [key for key in named if key.startswith(f"{MANAGER_SETTINGS}.") and key not in FIELDS]
    if own and _value(named, MANAGER) == "batch" and isinstance(stated, dict):
        arguments = nest({key.removeprefix(f"{MANAGER_SETTINGS}."): named.pop(key)[1] for key in own})
        named[REWARD_ARGUMENTS] = (REWARD_ARGUMENTS, arguments | stated)


def _ratio_cap(named: Named) -> None:
    """The first form of rollout correction: token weights with a cap, which is off unless it is positive."""
    key = f"{ACTOR}.tis_imp_ratio_cap"
    if key in named and isinstance(cap := _value(named, key), int | float | None):
        del named[key]
        if cap and cap > 0:
            _offer(named, {f"{CORRECTION}.rollout_is": "token", f"{CORRECTION}.rollout_is_threshold": cap})


def _flat_correction(named: Named) -> None:
    """verl 0.6.0 kept its keys directly under ``algorithm``, and needed a switch and a threshold."""
    defaults: dict[str, Any] = {"": False, "_threshold": None, "_threshold_lower": None}
    defaults |= {"_level": "token", "_mode": "truncate", "_veto_threshold": 1e-4}
    keys = {f"algorithm.rollout_is{ending}": default for ending, default in defaults.items()}
    switch, high, low, level, mode, veto = (_value(named, *item) for item in keys.items())
    if not (
        isinstance(switch, bool) and isinstance(high, int | float | None) and mode in ("truncate", "mask")
    ):
        return
    for key in keys:
        named.pop(key, None)
    if switch and high:
        threshold = f"{low or 1 / high}_{high}" if mode == "mask" else high
        values = {
            "rollout_is": level,
            "rollout_is_threshold": threshold,
            "rollout_token_veto_threshold": veto,
        }
        _offer(named, {f"{CORRECTION}.{name}": value for name, value in values.items()})


def _bypass(named: Named) -> None:
    """Bypass mode was also a policy loss, and REINFORCE in it had switches of its own."""
    if _value(named, loss := f"{ACTOR}.policy_loss.loss_mode") == "bypass_mode":
        named[loss] = (loss, "vanilla")
        named[f"{CORRECTION}.bypass_mode"] = (f"{CORRECTION}.bypass_mode", True)
    for switch in (f"{CORRECTION}.use_policy_gradient", f"{CORRECTION}.use_pure_rollout_correction"):
        if isinstance(_value(named, switch), bool) and named.pop(switch)[1]:
            _offer(named, {f"{CORRECTION}.loss_type": "reinforce"})


def _shared_threshold(named: Named) -> None:
    """The older rules of rejection took the weights' threshold unless they had their own."""
    if _value(named, f"{CORRECTION}.rollout_rs") in ("token", "sequence", "geometric"):
        key = f"{CORRECTION}.rollout_is_threshold"
        _offer(named, {f"{CORRECTION}.rollout_rs_threshold": _value(named, key, FIELDS[key].default)})
