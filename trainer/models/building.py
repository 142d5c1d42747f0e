"""Building the model that a source describes: the fast decoder, or transformers' own."""

import torch
from torch import nn

from trainer.models.decoder import build_decoder
from trainer.models.source import ModelSource
from trainer.models.stock.model import StockModel
from trainer.models.stock.plain import plain_model
from trainer.specs.families import HeadKind
from trainer.specs.surveyed import SurveyedShape


def build_model(source: ModelSource, head: HeadKind) -> nn.Module:
    """The model in fp32 on the meta device."""
    shape = source.shape
    with torch.device("meta"):
        if not isinstance(shape, SurveyedShape):
            return build_decoder(source, head)
        plain = plain_model(source.config, shape.attention, torch.float32)
        return StockModel(
            plain, head, logit_scale=shape.logit_scale, logit_cap=shape.logit_cap, fusable=shape.fusable
        )
