"""Loading a task by name."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

lazy import cloudpickle

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.table_schema import Table
from shufflefl_mq.tasks.builtin.digits import create_digits_task
from shufflefl_mq.tasks.builtin.fashion_mnist import DEBIAN_DIRECTORY, create_pixel_task, create_scattering_task
from shufflefl_mq.tasks.table_task import TableTask, create_table_task
from shufflefl_mq.training.task import Task

_IDX_TASK_FACTORIES = {"fashion-mnist": create_scattering_task, "fashion-mnist-pixels": create_pixel_task}
BUILTIN_TASK_NAMES = ("digits", *_IDX_TASK_FACTORIES)


def load_task(name: str, *, data_directory: Path | None = None) -> Task:
    """Load a built-in task, `module:attribute` or `path/file.py:attribute`.

    `data_directory` holds Fashion-MNIST's IDX files. Loading runs code, so `name` must never come from another party.
    """
    if name in _IDX_TASK_FACTORIES:
        return _IDX_TASK_FACTORIES[name](data_directory or DEBIAN_DIRECTORY)
    if data_directory is not None:
        raise UserError(f"only the Fashion-MNIST tasks read a data directory; {name} brings its own data")
    if name == "digits":
        return create_digits_task()
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        choices = f"{', '.join(BUILTIN_TASK_NAMES)}, module:attribute or path/file.py:attribute"
        raise UserError(f"unknown task {name!r}; use {choices}")
    module = _import_task_module(source)
    task = getattr(module, attribute, None)
    if not isinstance(task, Task):
        tasks = ", ".join(key for key, value in vars(module).items() if isinstance(value, Task))
        reason = f"is a {type(task).__name__}, not a Task" if hasattr(module, attribute) else "does not exist"
        raise UserError(f"task {name} {reason}; the Tasks in {source} are: {tasks or 'none'}")
    return task


def _import_task_module(source: str) -> ModuleType:
    path = Path(source).resolve() if source.endswith(".py") else None
    if path and not path.is_file():
        raise UserError(f"there is no task file {source}")
    # Let the task import sibling modules, as a script can.
    directory = str(path.parent if path else Path.cwd())
    if directory not in sys.path:
        sys.path.insert(0, directory)
    try:
        return _import_file(path) if path else importlib.import_module(source)
    except Exception as error:
        raise UserError(f"cannot import the task from {source}: {type(error).__name__}: {error}") from error


def _import_file(path: Path) -> ModuleType:
    # The prefix stops a file such as `random.py` from replacing the standard module.
    spec = importlib.util.spec_from_file_location(f"shufflefl_task_{path.stem}", path)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)  # A worker of `compare` cannot import it by this name.
    return module


def resolve_task(user_task: Task | str | None, table: Table | None) -> Task:
    """Load `user_task` and validate it against the run's `table`. Without one, create the task of `table`."""
    if user_task is None:
        if table is None:
            raise UserError("--task is needed: an invitation or a model never names code. Ask the operator for it")
        return create_table_task(table)
    task = load_task(user_task) if isinstance(user_task, str) else user_task
    # Other ranges or another order of values would fit the model's shape, and mean something else.
    for key in ("target", "numbers", "categories"):
        if table and isinstance(task, TableTask) and getattr(task.table, key) != getattr(table, key):
            raise UserError(f"the task's table differs from the run's in its {key}; ask the operator for the task")
    return task.bind_table(table)
