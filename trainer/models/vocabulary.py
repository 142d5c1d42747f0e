"""Whether the critic can read the tokens that the actor writes."""

from trainer.config.rehearsal import Rehearsal
from trainer.config.roles import roles
from trainer.config.schema import Config, Model
from trainer.data.tokenizer import load_tokenizer, local_tokenizer, tokenizer_folder
from trainer.errors import InputError
from trainer.pretrained.model_config import model_fields, shape_from
from trainer.specs.presets import find_preset


def check_critic_vocabulary(config: Config, rehearsal: Rehearsal) -> None:
    """Raise ``InputError`` if an id means another token to the critic, or lies past the critic's table.

    Embedding tables are often padded past the tokenizer's last id, and by different amounts in one family
    of models. Only the tokenizer's ids need a row.
    """
    built = roles(config)
    if "critic" not in built:
        return
    actor, critic = built["actor"].model, built["critic"].model
    emitted, rows = (
        shape_from(model, model_fields(model, use_preset=rehearsal.random_weights)).vocab
        for model in (actor, critic)
    )
    download = not rehearsal.random_weights
    actor_folder, critic_folder = (tokenizer_folder(model, download=download) for model in (actor, critic))
    comparable = critic_folder not in (None, actor_folder)
    if rows >= emitted and not comparable:
        return
    load = load_tokenizer if download else local_tokenizer
    if actor_tokenizer := load(actor):
        ids = actor_tokenizer.get_vocab()
        if comparable and (critic_tokenizer := load(critic)):
            _compare(ids, critic_tokenizer.get_vocab())
        if critic_folder:  # without a tokenizer, a table of another size is taken for another vocabulary
            emitted = min(emitted, max(ids.values()) + 1)
    if rows < emitted and not _same_family(actor, critic):
        raise InputError(
            f"critic.model.path: the critic reads the actor's tokens, but has a smaller vocabulary: its "
            f"vocab_size is {rows}, and the actor's ids go up to {emitted - 1}."
        )


def _compare(actor: dict[str, int], critic: dict[str, int]) -> None:
    differing = [token for token in actor | critic if actor.get(token) != critic.get(token)]
    if not differing:
        return
    ids_of_both = critic | actor
    token = min(differing, key=ids_of_both.__getitem__)
    in_actor, in_critic = (f"the id {ids[token]}" if token in ids else "no id" for ids in (actor, critic))
    raise InputError(
        "critic.model.path: the critic reads the actor's token ids, but its vocabulary differs from the "
        f"actor's in {len(differing)} of its tokens. For example, {token!r} has {in_actor} for the actor and "
        f"{in_critic} for the critic. Choose a critic with the actor's tokenizer."
    )


def _same_family(*models: Model) -> bool:
    """Whether these are unaltered presets of one family, such as Qwen2.5, which share their tokenizer."""
    families = set()
    for model in models:
        preset = find_preset(model.path)
        if preset is None or model.tokenizer_path or "vocab_size" in model.override_config:
            return False
        families.add(preset["hub_id"].partition("-")[0])
    return len(families) == 1
