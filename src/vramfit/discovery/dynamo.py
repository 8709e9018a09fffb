"""Dynamo's workers, which take their engine's flags beside their own.

From dynamo.vllm.backend_args and dynamo.common.configuration.groups.runtime_args.
"""

import re

from msgspec.structs import replace

from vramfit.discovery.command import Command
from vramfit.discovery.text import flag_groups, shown
from vramfit.redaction.messages import format_flag_name

_HARMLESS = re.compile(
    r"--(no-)?(dyn-.+|(nats|tcp)-tls-.+|(request|response|event)-plane|discovery-backend|store-kv"
    r"|namespace|endpoint(-types)?|is-(prefill|decode)-worker|migration-limit"
    r"|custom-jinja-template|use-vllm-tokenizer|dump-config-to|health-check-payload|fpm-trace"
    r"|engine-request-limit|kv-state-endpoint|enable-local-indexer|durable-kv-events"
    r"|mm-prompt-template|exclude-tools-when-tool-choice-none)"
)
_UNMODELLED = re.compile(
    r"--(benchmark-.+|embedding-.+|multimodal-.+|classify-worker|custom-encoder-class|enable-rl"
    r"|gms-shadow-mode|realtime|route-to-encoder|output-modalities|model-express-url|omni)"
)


def without_dynamo_flags(launch: Command) -> Command:
    words, *groups = flag_groups(launch.words)
    for group in groups:
        name = shown(group[0]).partition("=")[0].replace("_", "-")
        if _UNMODELLED.fullmatch(name):
            return launch.given_up(f"vramfit does not model Dynamo's {format_flag_name(name)}.")
        if not _HARMLESS.fullmatch(name):
            words += group
    return replace(launch, words=tuple(words))
