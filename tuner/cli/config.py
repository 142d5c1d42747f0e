"""``tuner config``."""

import sys

from trainer.config.load import dump_config
from trainer.config.secrets import masked, secret_values
from tuner.cli.job import DeviceOption, GpusOption, JobArgs, ModelOption, resolve_job


def command(
    args: JobArgs = None, model: ModelOption = None, gpus: GpusOption = None, device: DeviceOption = None
) -> None:
    """Check a job's keys and print the whole config as YAML.

    It opens no model, data file or GPU. Secrets are masked.
    """
    config = resolve_job(args, model, gpus, device, runs=False).config
    for key in secret_values(config):
        print(f"{key} is masked. A reference such as ${{oc.env:NAME}} is printed as it is.", file=sys.stderr)
    sys.stdout.write(dump_config(masked(config)))
