"""What `python -m dynamo.vllm` adds to any Dynamo worker's flags."""

from msgspec.structs import replace

from vramfit.discovery.command import Command
from vramfit.discovery.dynamo import without_dynamo_flags
from vramfit.discovery.text import flag_groups, partition, shown
from vramfit.redaction.messages import format_flag_name

MODULE = "dynamo.vllm"
NIXL = '{"kv_connector":"NixlConnector","kv_role":"kv_both"}'


def engine_launch(launch: Command) -> Command:
    words, *flags = flag_groups(launch.words)
    for flag, *values in flags:
        typed, has_value, inline = partition(flag, "=")
        name, given = shown(typed).replace("_", "-"), [inline] if has_value else values
        if name == "--connector" and given == ["nixl"]:
            words += ["--kv-transfer-config", NIXL]
        elif name == "--connector" and given in (["none"], ["null"]):
            continue
        elif name == "--connector" or given == ["encode"]:
            flag_name = format_flag_name(name)
            return launch.given_up(f"vramfit does not model this use of Dynamo's {flag_name}.")
        elif name not in ("--disaggregation-mode", "--enable-multimodal"):
            words += [flag, *values]
    return without_dynamo_flags(replace(launch, words=tuple(words)))
