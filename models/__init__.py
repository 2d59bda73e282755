"""Language models as pure functions of a parameter tree."""

from fn_parallel.models import layers
from fn_parallel.models.low_rank import lora
from fn_parallel.models.model import Model, from_function
from fn_parallel.models.modules.adopting import from_module
from fn_parallel.models.pretrained import from_pretrained
from fn_parallel.models.transformer import from_config

__all__ = [
    "Model",
    "from_config",
    "from_function",
    "from_module",
    "from_pretrained",
    "layers",
    "lora",
]
