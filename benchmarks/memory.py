"""The peak memory that `plan` predicts for each case of `benchmarks.step`, which measures it.

python -m benchmarks.memory
"""

import fn_parallel as fp
from benchmarks import workloads
from fn_parallel import models, optim, tools

if __name__ == "__main__":
    tx = optim.chain(optim.clip_by_global_norm(workloads.CLIP_NORM), optim.adamw(1e-3))
    for name in ("moe", "dense"):
        work = workloads.WORKLOADS[name]
        for rows in (work.rows, *work.larger_rows):
            job = tools.Job(models.from_config(work.config), tx, "bf16", work.batch // rows)
            (cost,) = tools.plan(job, fp.Spec(mesh={"dp": 1}), (work.batch, work.seq_len)).ranks
            print(f"{name}, {rows} rows: {cost.peak / 2**30:.1f} GiB")
