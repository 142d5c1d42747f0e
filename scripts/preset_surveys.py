"""Store the shapes of the presets that the fast decoder cannot run, so that planning them needs no torch.

Run ``python -m scripts.preset_surveys`` after adding such a preset.
"""

import json
from dataclasses import asdict

from trainer.config.schema import Model
from trainer.pretrained.model_config import model_fields, shape_from
from trainer.specs.presets import SURVEYS, presets


def main() -> None:
    lines = []
    for name, preset in presets().items():
        model = Model(path=name)
        shape = shape_from(model, model_fields(model, use_preset=True))
        if not shape.fast:
            lines.append(f"  {json.dumps(preset['hub_id'])}: {json.dumps(asdict(shape))}")
    SURVEYS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
