"""Fetching a job's models before any rank starts."""

from collections import defaultdict

from trainer.config.rehearsal import Rehearsal
from trainer.config.roles import roles
from trainer.config.schema import Config
from trainer.pretrained.files import Part, config_files, generation_files, tokenizer_files, weight_files
from trainer.pretrained.model_config import load_shape, model_folder, source


def download_models(config: Config, rehearsal: Rehearsal) -> None:
    """Put all that the job's ranks will read into the hub's cache, so that none of them asks the hub.

    Under random weights that is nothing for a preset, and only ``config.json`` for another model.
    """
    wanted: dict[str, list[Part]] = defaultdict(list)
    for role in roles(config).values():
        model = role.model
        # A model that cannot be trained is refused here, before its weights are downloaded.
        load_shape(model)
        if not rehearsal.random_weights:
            wanted[source(model.tokenizer_path or model.path)] += [config_files, tokenizer_files]
            wanted[source(model.path)] += [config_files, generation_files, weight_files]
    for path, parts in wanted.items():
        model_folder(path, parts)
