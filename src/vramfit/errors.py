"""Errors that name their cause. The command line turns each into exit code 2."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

from vramfit.redaction.messages import format_flag_name
from vramfit.wording import nearest_tip


class VramfitError(Exception):
    """`file` and `line` say where the cause is, if it is in a file."""

    kind = "error"

    def __init__(
        self,
        message: str,
        tip: str | None = None,
        *,
        file: Path | None = None,
        line: int | None = None,
    ) -> None:
        super().__init__(f"{message} {tip}" if tip else message)
        self.message = message
        self.tip = tip
        self.file = file
        self.line = line

    def reworded(self, reword: Callable[[str], str]) -> Self:
        self.message, self.tip = reword(self.message), self.tip and reword(self.tip)
        self.args = (reword(str(self)),)
        return self


class InputError(VramfitError):
    """A flag, option or file of the user's is wrong."""

    kind = "input"


class UnknownFlag(InputError):
    def __init__(self, engine: str, flag: str, known: Iterable[str]) -> None:
        self.engine, self.flag, self.known = engine, flag, list(known)
        message = f"{engine} has no flag {format_flag_name(flag)}"
        super().__init__(message.removesuffix(".") + ".", nearest_tip(flag, self.known))


class ModelError(VramfitError):
    """The model could not be read, or contradicts itself."""

    kind = "model"


class HubUnreachable(ModelError):
    """The Hub did not answer, or not for now."""


class HardwareError(VramfitError):
    """The GPUs could not be found or described."""

    kind = "hardware"


class UnmodelledHardware(HardwareError):
    """A real accelerator, on which vramfit cannot say what happens."""


class OutputError(VramfitError):
    """A report could not be written."""


def error_at(file: Path, line: int, message: str, tip: str | None = None) -> InputError:
    return InputError(f"{file}:{line}: {message}", tip, file=file, line=line)
