"""Language models as pure functions of a parameter tree."""

from fn_parallel.models.model import Model, from_config, from_pretrained

__all__ = ["Model", "from_config", "from_pretrained"]
