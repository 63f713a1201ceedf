"""The prompt: line editing, history and completion."""

import os
import readline
from functools import partial
from pathlib import Path

from flowsig import __version__
from flowsig.lang import CommandError, Interpreter
from flowsig.lang.completion import completions
from flowsig.runtime.errors import StartError
from flowsig.runtime.terminal import complain, report
from svcmgrd.completion import running
from svcmgrd.session import Session

PROMPT = "svcmgrd> "
HISTORY_LINES = 5000


class Repl:
    def __init__(self, interpreter: Interpreter, session: Session) -> None:
        self._interpreter, self._session = interpreter, session
        self._history = _History(session.settings.svcmgrd.history or _default_history())
        self._matches: list[str] = []
        readline.set_completer(self._complete)
        readline.set_completer_delims(" \t")
        is_libedit = "libedit" in (readline.__doc__ or "")
        readline.parse_and_bind("bind ^I rl_complete" if is_libedit else "tab: complete")

    def run(self) -> None:
        print(f"Flowsig {__version__}. 'help' lists the commands, Tab completes, Ctrl-D ends.")
        while not self._session.has_quit:
            try:
                self._one_line()
            except KeyboardInterrupt:
                print()
            except EOFError:
                print()
                return

    def _one_line(self) -> None:
        try:
            line = input(PROMPT)
            self._history.save()
            self._session.carry_out(self._interpreter.run_line(line))
        except (CommandError, StartError) as error:
            report(error)
        except UnicodeDecodeError:
            complain("the line is not UTF-8 text")

    def _complete(self, start: str, index: int) -> str | None:
        if index == 0:
            before = readline.get_line_buffer()[: readline.get_begidx()]
            model = self._interpreter.model
            found = completions(model, before, start, partial(running, self._session, model))
            self._matches = [each if each.endswith("/") else each + " " for each in found]
        return self._matches[index] if index < len(self._matches) else None


def _default_history() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "flowsig", "history")


class _History:
    """Appends each line at once, so a killed session loses none and two can run side by side."""

    def __init__(self, path: Path) -> None:
        self._path: Path | None = path
        readline.set_history_length(HISTORY_LINES)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() and path.stat().st_size:
                readline.read_history_file(path)
            elif not path.exists():
                readline.write_history_file(path)
        except OSError as error:
            self._give_up(error)
        self._saved = readline.get_current_history_length()

    def save(self) -> None:
        length = readline.get_current_history_length()
        try:
            if self._path and length > self._saved:
                readline.append_history_file(length - self._saved, self._path)
        except OSError as error:
            self._give_up(error)
        self._saved = length

    def _give_up(self, error: OSError) -> None:
        complain(f"the history is not saved: {self._path}: {error.strerror}")
        self._path = None
