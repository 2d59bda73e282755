"""Going on from a checkpoint: the run's own newest, or that of `resume_from`."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

import fn_parallel as fp
from fn_parallel import InputError, Mesh, models
from fn_parallel.core import settings
from fn_parallel.data.tokenizer import Tokenizer
from fn_parallel.storage import checkpoint, hub
from fn_parallel.train import own_model, references
from fn_parallel.train.command import Command, unused
from fn_parallel.train.defaults import Fault, ends_at_zero
from fn_parallel.train.job import Job
from fn_parallel.train.run_file import Distill, Dpo, Run, by_key, read

# In a checkpoint: the fingerprints of its training data and of its Python files, its `Origin`, and
# the config of its teacher.
DATA, CODE, ORIGIN, TEACHER = "data.sha256", "code.sha256", "origin.json", "teacher.json"
# The keys that leave the numbers of the steps so far alone. The data is judged by its rows.
FREE = (
    "steps",
    "epochs",
    "micro_batches",
    "eval",
    "checkpoint",
    "time_limit",
    "timeout",
    "deterministic",
    "tensorboard",
    "trackers",
    "skip_steps",
    "out",
    "data.path",
    "data.too_long",
)


class Origin(NamedTuple):
    """The step at which a run's `out` began, and how many rows of its data had been read."""

    step: int = 0
    rows: int = 0


@dataclass(frozen=True)
class Saved:
    """A sound checkpoint of some run."""

    reader: checkpoint.Reader
    run: Run
    is_own: bool  # or else it is from `resume_from`

    @property
    def folder(self) -> Path:
        return self.reader.folder

    @property
    def files(self) -> Path:
        """Its model's config and tokenizer."""
        return self.folder / "model"

    @property
    def step(self) -> int:
        return self.reader.manifest.values["step"]

    def text(self, name: str) -> str | None:
        return (self.folder / name).read_text() if name in self.reader.manifest.sha256 else None

    def origin(self, fingerprint: str) -> Origin:
        """That of a run which goes on from here with this data."""
        before = Origin(**json.loads(self.text(ORIGIN) or "{}"))
        if self.is_own:
            return before
        rows = before.rows + (self.step - before.step) * self.run.batch
        return Origin(self.step, rows if self.text(DATA) == fingerprint else 0)


def find(run: Run, mesh: Mesh) -> Saved | None:
    """What a run goes on from, if anything. All ranks must call it."""
    if own := _newest_first(Path(run.out), mesh):
        reader, damage = checkpoint.first_sound(own, mesh)
        for cause in damage if mesh.rank == 0 else ():
            print(f"Note: {cause} Trying the checkpoint before it.", file=sys.stderr)
    elif run.resume_from:
        with settings.blame("resume_from"):
            source = Path(run.resume_from).expanduser()
            folders = _newest_first(source, mesh) or [source]
            if not mesh.exchange(checkpoint.is_one(source) or folders != [source])[0]:
                raise InputError(f'{source} is not a checkpoint, or the "out" of a run with one.')
            reader = checkpoint.newest(folders, mesh, lambda sound: f"resume_from={sound}")
    else:
        return None
    with mesh.agree():
        if "run.yaml" not in reader.manifest.sha256:
            raise InputError(f"{reader.folder} was not saved by `train`, so it has no run.yaml.")
        return Saved(reader, stored(reader.folder, run), is_own=bool(own))


def stored(folder: Path, run: Run) -> Run:
    """The run that made a checkpoint, to be compared with this one."""
    first = read(folder / "run.yaml", [])
    if settings.format_of(folder / "run.yaml") == 1 and first.optimizer.schedule == "constant":
        # The file does not tell whether this key was given, and it had no effect.
        until = run.optimizer.decay_until if run.optimizer.schedule == "constant" else None
        first = replace(first, optimizer=replace(first.optimizer, decay_until=until))
    return first


def inherit(run: Run, model: models.Model, first: Run, is_own: bool) -> Run:
    """The run with its open choices as they were first made, where the grounds for them hold."""
    # Pairs are read in the same order, packed or not, so their packing can be chosen again.
    is_alike = run.objective == first.objective and not run.has_pairs
    if is_own or (is_alike and not model._reach().other_documents):
        run = _filled(run, first, ["data", "pack"])
    rows = [(x.data.path, x.data.seq_len, x.data.pack) for x in (run, first)]
    kept = ["precision", "optimizer.lr", "moe.balance", "moe.bias_rate", "checkpoint.keep"]
    kept += ["resume_from"] * is_own + ["steps"] * (run.epochs is None)
    kept += ["data.too_long"] * (is_own or rows[0] == rows[1])
    for key in kept:
        run = _filled(run, first, key.split("."))
    return run


def with_past_skips(run: Run, saved: Saved) -> Run:
    """The run with any steps that were skipped before its `out` began."""
    began = saved.origin("").step
    past = {step for step in saved.run.skip_steps if step <= began}
    return replace(run, skip_steps=sorted(past | {*run.skip_steps}))


def other_reference(run: Run, first: Run) -> str | None:
    """Why the first run's checkpoint lacks the weights that this run's objective compares with."""
    now, was = run.objective, first.objective
    if isinstance(now, Dpo) and not isinstance(was, Dpo):
        return "it has no starting model for DPO"
    if isinstance(now, Distill) and now.teacher != getattr(was, "teacher", None):
        return f"it does not hold the teacher {now.teacher}"
    return None


def inherit_decay(run: Run, first: Run, is_own: bool) -> Run:
    """Once the steps are counted. With `resume_from`, another number stretches the schedule."""
    same = is_own or run.steps == first.steps
    falls = run.optimizer.schedule != "constant"
    return _filled(run, first, ["optimizer", "decay_until"]) if same and falls else run


def changes(run: Run, model: models.Model, fingerprint: str, saved: Saved) -> Iterator[Fault]:
    """Why this is not the run that made the checkpoint."""
    yield from (Fault(cause, {}) for cause in _changed_keys(run, saved.run).values())
    is_old = settings.format_of(saved.folder / "run.yaml") == 1
    same_keys = (run.data.seq_len, run.data.pack) == (saved.run.data.seq_len, saved.run.data.pack)
    if saved.text(DATA) != fingerprint and same_keys:
        cause = "data.path does not hold the data that it was trained on"
        yield Fault(
            cause + ", or this release reads it into other rows (see CHANGELOG.md)" * is_old, {}
        )
    for step in sorted(x for x in {*run.skip_steps} ^ {*saved.run.skip_steps} if x <= saved.step):
        yield Fault(f"skip_steps has changed for step {step}, which is past", {})
    if edit := edited(run, saved):
        yield Fault(edit, {})
    if not run.model.endswith(".py"):
        return
    before = hub.parse_json(saved.text("model/config.json") or "{}")
    for key, value in described(model).items():
        if before.get(key, value) != value:
            yield Fault(f"the model's {key} is {value} but was {before[key]}", {})
    if is_old and run.steps != saved.step and model._draws():
        yield Fault("the module's random draws, such as dropout, depended on the spec", {})


def edited(run: Run, saved: Saved) -> str | None:
    same_files = run.code and run.code == saved.run.code
    if same_files and saved.text(CODE) not in (None, own_model.digest(*run.code)):
        return f"the code of {' or '.join(map(str, run.code))} has been edited"
    return None


def check_meaning(run: Run, job: Job, saved: Saved) -> None:
    """Refuse to give the checkpoint's weights another meaning, which their shapes would allow."""
    was = saved.run.new_tokens
    if run.model == saved.run.model and run.new_tokens[: len(was)] != was:
        raise InputError(
            f"new_tokens must begin with {json.dumps(was, ensure_ascii=False)}, whose rows "
            f"{saved.folder} has learnt. Put any others after them."
        )
    own = Tokenizer(run.other_tokenizer or job.model._folder)
    may_differ = other_model_keys(run, saved.run) and saved.files.is_dir()
    if may_differ and (difference := own.first_difference(Tokenizer(saved.files))):
        raise InputError(
            f"{saved.folder} was trained with another tokenizer: {difference}. Keep that one, or "
            f"start anew from its weights with model={saved.folder}."
        )
    if isinstance(job.reference, references.Distill) and not other_reference(run, saved.run):
        before = json.loads(saved.text(TEACHER) or "{}")
        for key, value in described(job.reference.teacher).items():
            if before and before.get(key) != value:
                raise InputError(
                    f"the teacher's {key} is {value} but was {before.get(key)} in {saved.folder}, "
                    "which holds its weights. Change its config.json back."
                )


def other_model_keys(run: Run, first: Run) -> list[str]:
    keys = "model", "revision", "config", "tokenizer", "new_tokens", "lora"
    return [key for key in keys if getattr(run, key) != getattr(first, key)]


def described(model: models.Model) -> dict[str, object]:
    """Its config, without where it came from."""
    about = "_name_or_path", "transformers_version", "_commit_hash", "architectures"
    return {key: value for key, value in model._hf_config.items() if key not in about}


def check(run: Run, faults: list[Fault], state: fp.State, saved: Saved, command: Command) -> None:
    """Refuse to go on with a state of other leaves, or in the same `out` with other numbers."""
    causes, out = [fault.cause for fault in faults], Path(run.out)
    mend = {key: value for fault in faults for key, value in fault.mend.items()}
    if misfit := other_reference(run, saved.run) or saved.reader.misfit(state):
        anew = mend | {"resume_from": None} if run.resume_from else mend
        anew |= {"out": unused(out, "anew")} if saved.is_own else {}
        keeps_lora = run.lora == saved.run.lora  # a checkpoint opens with its adapters
        plain = not (run.model.endswith(".py") or command.is_demo)
        plain = plain and (keeps_lora or not saved.run.lora)
        if plain and run.model == saved.run.model:
            # As weights that were read, they would get a fine-tune's rate and no balancing.
            anew |= {"model": saved.folder, "optimizer.lr": run.optimizer.lr}
            anew |= {"lora": None} if saved.run.lora else {}
            anew |= {"revision": None} if run.revision else {}
            anew |= {"new_tokens": []} if run.new_tokens else {}
            anew |= {f"moe.{k}": x for k in ("balance", "bias_rate") if (x := getattr(run.moe, k))}
        raise InputError(
            f"{saved.folder} is from another run: {'; '.join([*causes, misfit])}. To continue it, "
            "change that back: resume_from needs a state of the same shape. To start anew"
            + " from its weights" * ("model" in anew)
            + command.changed(anew)
        )
    if faults:
        raise InputError(_way_on(run, causes, mend, saved, command))


@contextmanager
def naming_changes(run: Run, saved: Saved | None, command: Command) -> Iterator[None]:
    """If another model or other rows cannot even be read, the change may be the mistake."""
    try:
        yield
    except InputError as error:
        changed = _changed_keys(run, saved.run) if saved and saved.is_own else {}
        causes = [changed[key] for key in ("model", "tokenizer", "data.seq_len") if key in changed]
        if not (saved and causes):
            raise
        causes.append(f"and {str(error).rstrip('.')}")
        raise InputError(_way_on(run, causes, {}, saved, command)) from None


def _way_on(
    run: Run, causes: list[str], mend: dict[str, Any], saved: Saved, command: Command
) -> str:
    if saved.is_own and run.resume_from != saved.run.resume_from:  # it is that one which is meant
        keys: dict[str, Any] = {"out": unused(Path(run.out), "again")}
        return (
            f"{run.out} holds another run. To take resume_from to a new one{command.changed(keys)}"
        )
    keys = mend | {"resume_from": saved.folder, "out": unused(Path(run.out), f"from-{saved.step}")}
    if run.steps and run.steps <= saved.step:  # none would be left
        keys["steps"] = 2 * saved.step
        keys |= {"optimizer.decay_until": 2 * saved.step} if ends_at_zero(run.optimizer) else {}
    return (
        f"{saved.folder} cannot go on in the same out: {'; '.join(causes)}. "
        f"To go on from its step in a new one{command.changed(keys)}"
    )


def _changed_keys(run: Run, first: Run) -> dict[str, str]:
    was, now = by_key(first), by_key(run)
    return {
        key: f"{key} is {now.get(key, 'null')} but was {was.get(key, 'null')}"
        for key in now | was
        if now.get(key, "null") != was.get(key, "null")
        and not any(key == name or key.startswith(f"{name}.") for name in FREE)
    }


def after_divergence(run: Run, command: Command) -> str:
    """The way on: from the newest checkpoint if there is one, at a lower rate."""
    o, out = run.optimizer, Path(run.out)
    keys: dict[str, object] = {"optimizer.lr": float(f"{(o.lr or 0) / 3:.2g}")}
    if o.min_lr and o.schedule != "constant":
        keys["optimizer.min_lr"] = float(f"{o.min_lr / 3:.2g}")
    if not (saved := checkpoint.of_run(out)):
        return f"To try again at a lower rate{command.changed(keys)}"
    keys |= {"resume_from": saved[max(saved)], "out": unused(out, f"from-{max(saved)}")}
    return f"To go on from step {max(saved)} at a lower rate{command.changed(keys)}"


def notes(run: Run, saved: Saved) -> list[str]:
    """What an allowed change does to the numbers from here on."""
    was, found = saved.run, []
    scoped = run.moe.balance and run.moe.balance_over == "micro_batch"
    if scoped and was.micro_batches != run.micro_batches:
        found.append(
            f"micro_batches was {was.micro_batches}. The balance loss is over each, so its numbers "
            "will differ."
        )
    if (run.model, run.revision) != (was.model, was.revision):
        found.append(f"the weights are those of {saved.folder}, and not those of {run.model}.")
    until, before = run.optimizer.decay_until, was.optimizer.decay_until
    if until and before and until != before:
        found.append(f"the rate now falls until step {until}, and not until step {before}.")
    return found


def _newest_first(out: Path, mesh: Mesh) -> list[Path]:
    """One rank's listing, since a network file system may show each machine another."""
    names = mesh.exchange([folder.name for folder in checkpoint.of_run(out).values()])[0]
    return [out / "checkpoints" / name for name in reversed(names)]


def _filled(keys: Any, first: Any, path: list[str]) -> Any:
    """The keys with the first run's value at a path, if they have none."""
    name, *rest = path
    value, old = getattr(keys, name), getattr(first, name)
    value = _filled(value, old, rest) if rest else old if value is None else value
    return replace(keys, **{name: value})
