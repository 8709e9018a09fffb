"""Print one release's argument parser as JSON. It runs with that release on the Python path."""

import argparse
import json


def main() -> None:
    import transformers

    # One Transformers serves every release here, and already has configs that some register.
    transformers.AutoConfig.register = lambda *_, **__: None
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    rows = [
        {
            "spellings": action.option_strings,
            "dest": action.dest,
            "nargs": action.nargs,
            "action": type(action).__name__,
            "const": action.const,
            "type": getattr(action.type, "__name__", None),
            "choices": action.choices and sorted(map(str, action.choices)),
        }
        for action in parser._actions
        if action.dest != "help"
    ]
    print(json.dumps(rows, default=str))


if __name__ == "__main__":
    main()
