"""The command line, where rank 1 goes wrong in step 4 as $FAULT says, and each notes its pid."""

import os
import signal
import time
from pathlib import Path

from fn_parallel.cli.main import main
from fn_parallel.engine.jit.jitted import Jitted


def step(self, state, batch, real=Jitted.__call__):
    rank, fault = os.environ["RANK"], os.environ.get("FAULT")
    if not Path(f"pid-{rank}").exists():
        Path(f"pid-{rank}").write_text(str(os.getpid()))
    if fault and state.step == 3:
        if rank == "0":
            time.sleep(600)  # as if in an NCCL collective, which a peer's end does not interrupt
        if rank == "1":
            Path("faulted").touch()
            if fault == "death":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ZeroDivisionError("on purpose")
    return real(self, state, batch)


Jitted.__call__ = step
if __name__ == "__main__":
    main()
