"""Replace the values of one launch that are not safe to print."""

import re
from collections.abc import Iterable, Mapping

from vramfit.quoting import quote_shell_word
from vramfit.redaction.json_values import redact_json
from vramfit.redaction.messages import format_value, redact_url
from vramfit.redaction.names import classify_name, is_credential_name, is_printable_name
from vramfit.redaction.placeholders import (
    PlaceholderNames,
    format_placeholder,
    is_variable_name,
    quote_redacted_word,
    to_variable_name,
)
from vramfit.redaction.secrets import Secret, select_secrets
from vramfit.redaction.value_types import FlagClassifier, ValueType

_MAX_QUOTED_LENGTH = 80
_READ_ONLY_VARIABLES = ("BASHOPTS", "EUID", "PPID", "SHELLOPTS", "UID")  # in bash
_REFERENCE = r"\$\{(\w+)\}"
# The user chooses these freely, so they may repeat a secret. The other types decide the verdict.
_FREE_TEXT_TYPES = (ValueType.NAME, ValueType.PATH)


def _is_printable(value: str, value_type: ValueType | None) -> bool:
    return not value or (value_type is not None and value_type.matches(value))


def _get_variable_name(name: str) -> str:
    if is_variable_name(name):
        return name
    return to_variable_name(name)


class Redactor:
    """The variables and flags of one launch. Nothing is classified until a value is printed."""

    def __init__(self) -> None:
        # The innermost first, each with whether it is ambient.
        self._environments: list[tuple[Mapping[str, str], bool]] = []
        self._flags: dict[tuple[str, str], FlagClassifier] = {}
        self._placeholder_names = PlaceholderNames()
        self._unresolved_variables: set[str] = set()
        self._expression_count = 0
        self._secrets: list[Secret] | None = None

    def add_variables(self, env: Mapping[str, str], is_ambient: bool = False) -> None:
        """Add variables that override those added before. The launch sets no ambient one."""
        self._environments.insert(0, (env, is_ambient))
        self._secrets = None

    def add_flag(self, path: str, value: str, classify: FlagClassifier) -> None:
        self._flags[path, value] = classify
        self._secrets = None

    def add_unresolved_variable(self, name: str) -> str:
        """Return the text that stands for the variable `name`, whose value is not known."""
        reference = f"${{{name}}}"
        self._unresolved_variables.add(name)
        self._placeholder_names.allocate(name, reference, lambda _name: None)
        return reference

    def add_unresolved_expression(self) -> str:
        """Return a unique text that stands for a value that is not known and has no name."""
        self._expression_count += 1
        return f"${{EXPRESSION_{self._expression_count}}}"

    def _find_secrets(self) -> list[Secret]:
        if self._secrets is None:
            self._secrets = []
            for env, is_ambient in self._environments:
                for secret in select_secrets(env.items(), is_ambient):
                    if not _is_printable(secret.value, classify_name(secret.variable_name)):
                        self._secrets.append(secret)
            flags = [
                (to_variable_name(path), value)
                for (path, value), classify in self._flags.items()
                if classify(path) is None
            ]
            self._secrets += select_secrets(flags, is_ambient=False)
        return self._secrets

    def _get_variable(self, name: str) -> str | None:
        return next((env[name] for env, _ in self._environments if name in env), None)

    def _create_placeholder(self, preferred_name: str, value: str) -> str:
        name = self._placeholder_names.allocate(preferred_name, value, self._get_variable)
        return format_placeholder(name)

    def _repeats_secret(self, value: str, value_type: ValueType | None) -> bool:
        if ValueType.NUMBER.matches(value):
            return False
        is_free_text = value_type in _FREE_TEXT_TYPES
        return any(
            secret.value in value and (is_free_text or secret.is_credential)
            for secret in self._find_secrets()
        )

    def _format_printable(self, value: str, value_type: ValueType | None) -> str | None:
        """Return the text to print for `value`, or None if a placeholder must replace all of it."""
        if value_type is ValueType.MODEL:
            return redact_url(value, self._create_placeholder)
        references = re.findall(_REFERENCE, value)
        if references and self._unresolved_variables.issuperset(references):
            # A reference is as printable as the text around it. It may be the start of a path.
            is_whole_value = re.fullmatch(_REFERENCE, value) is not None
            if is_whole_value or _is_printable(re.sub(_REFERENCE, "/", value), value_type):
                return re.sub(_REFERENCE, lambda match: format_placeholder(match[1]), value)
        elif _is_printable(value, value_type) and not self._repeats_secret(value, value_type):
            return value
        return None

    def redact_variable(self, name: str, value: str) -> str:
        """Return `value`, or a placeholder if the variable `name` is not safe to print."""
        printable = self._format_printable(value, classify_name(name))
        if printable is None:
            return self._create_placeholder(_get_variable_name(name), value)
        return printable

    def redact_flag(
        self, path: str, value: str, classify: FlagClassifier, placeholder_name: str | None = None
    ) -> str:
        """Return `value`, with a placeholder for each part that is not safe to print.

        `path` is the flag's long name, with any JSON keys after dots.
        """

        def get_name(member_path: str, text: str) -> str:
            for value, name, _ in self._find_secrets():
                if value == text == self._get_variable(name) and is_variable_name(name):
                    return name
            return placeholder_name or to_variable_name(member_path)

        def redact_member(member_path: str, text: str) -> str:
            printable = self._format_printable(text, classify(member_path))
            if printable is None:
                return self._create_placeholder(get_name(member_path, text), text)
            return printable

        is_json_flag = classify(path.partition(".")[0]) is ValueType.JSON
        if is_json_flag and value.lstrip().startswith(("{", "[")):
            redacted = redact_json(path, value, redact_member)
            return redacted or self._create_placeholder(get_name(path, value), value)
        return redact_member(path, value)

    def _get_flag_types(self, value: str) -> list[ValueType | None]:
        return [classify(path) for (path, text), classify in self._flags.items() if text == value]

    def is_redacted_by_flag(self, value: str) -> bool:
        """Return whether the launch passes `value` to a flag that is not safe to print."""
        return None in self._get_flag_types(value)

    def is_printed_by_flag(self, value: str) -> bool:
        """Return whether the launch passes `value` as a model, a number or a keyword."""
        if format_value(value) != value or self._repeats_secret(value, None):
            return False
        return any(
            _is_printable(value, value_type) and value_type not in _FREE_TEXT_TYPES
            for value_type in self._get_flag_types(value)
        )

    def format_assignments(self, env: Mapping[str, str]) -> list[str]:
        """Return the shell words that set `env` for a command."""
        words = []
        changed_placeholders: list[str] = []
        requires_env_program = False
        for name, value in env.items():
            if not is_printable_name(name, value):
                continue
            redacted = self.redact_variable(name, value)
            words.append(f"{quote_shell_word(name)}={quote_redacted_word(redacted)}")
            # The shell assigns from left to right, and `env` only after all words are expanded.
            reads_changed_variable = any(text in redacted for text in changed_placeholders)
            if reads_changed_variable or not is_variable_name(name) or name in _READ_ONLY_VARIABLES:
                requires_env_program = True
            if redacted != format_placeholder(name):
                changed_placeholders.append(format_placeholder(name))
        if requires_env_program:
            return ["env", "--", *words]
        return words

    def _is_copied_to_variable(self, secret: Secret) -> bool:
        """Return whether `secret` is a credential that is part of an ordinary variable's value."""
        return secret.is_credential and any(
            secret.value in value and not is_credential_name(name)
            for env, _ in self._environments
            for name, value in env.items()
        )

    def redact_message(self, message: str, quoted_values: Iterable[str]) -> str:
        """Return `message` with `$NAME` for each secret that it may quote.

        A message quotes only `quoted_values` and the invalid value of a variable.
        """
        quoted_text = "\n".join(quoted_values)
        for secret in sorted(self._find_secrets(), key=lambda secret: -len(secret.value)):
            value, name, _ = secret
            if value in quoted_text or self._is_copied_to_variable(secret):
                replacement = f"${name}" if is_variable_name(name) else "<redacted>"
                for text in (value, repr(value)[1:-1], value[:_MAX_QUOTED_LENGTH]):
                    message = message.replace(text, replacement)
        return message
