"""Importing this, ahead of torchtitan 0.4.0, patches torch 2.11 to run it on one GPU.

torchtitan is written for torch 2.15. The patches last for the process, which times nothing else.
"""

import sys
from typing import Any
from unittest.mock import Mock

import torch
import torch_remat
from torch.distributed import fsdp, pipelining

_torch_compile = torch.compile


def _compile(*args: Any, recompile_limit: int | None = None, **kwargs: Any) -> Any:
    """torch.compile, less the two settings that 2.11 rejects."""
    if options := kwargs.get("options"):
        options.pop("max_complex_pointwise_cat_inputs", None)
    return _torch_compile(*args, **kwargs)


vars(torch)["compile"] = _compile

# Only imported: they serve CUDA graphs, pipelines and FSDP, none of which runs here.
sys.modules["torch.cuda._graph_annotations"] = Mock()
vars(pipelining).setdefault("analyze_pipeline_activation_liveness", Mock)
vars(pipelining).setdefault("PipelineStageInfo", Mock)
vars(fsdp).setdefault("DataParallelMeshDims", Mock)

# The real one reads a ContextVar, which breaks a compiled block. No workload recomputes.
vars(torch_remat)["is_recomputing"] = lambda: False
