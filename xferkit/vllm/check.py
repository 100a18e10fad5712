"""Says whether the KV connector serves a model with these arguments of `vllm serve`.

`xferkit doctor` runs it as a program. It loads no weights, but hashes their files as a server
would, so that no server has to.
"""

import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from xferkit import Config, ConfigError
from xferkit.vllm import identity, internals
from xferkit.vllm.kv import groups


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def check(arguments: Sequence[str], values: Mapping[str, Any]) -> str:
    """Describes what is served, or raises."""
    internals.check_version()
    try:
        parser = _Parser()
        ServeSubcommand().subparser_init(parser.add_subparsers())
        parsed = parser.parse_args(["serve", *arguments])
        parsed.model = parsed.model_tag or parsed.model
        vllm_config = EngineArgs.from_cli_args(parsed).create_engine_config()
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".").replace(". ", "; ")[:600]
        raise ConfigError(
            f"vLLM does not take these arguments: {cause}. Give what follows `vllm serve`."
        ) from None
    model, settings = vllm_config.model_config, Config(**values).settings
    groups.refuse_settings(vllm_config, settings)
    if model.is_hybrid or model.is_attention_free:
        groups.refuse_state(vllm_config, settings, recurrent=True)
    served = model.architecture
    if identity.draft_model(vllm_config):
        served += f" with {vllm_config.speculative_config.method}"
    if identity.describe_kv(vllm_config, settings)["weights"] == identity.RESIDENT:
        return f"{served}, known by its resident weights: {identity.doubt_about_files(vllm_config)}"
    return f"{served}, known by {'weights_id' if settings.weights_id else 'its hashed weights'}"


def main(answer_path: str) -> None:
    asked = json.load(sys.stdin)
    try:
        answer = {"served": check(asked["arguments"], asked["values"])}
    except ConfigError as error:
        answer = {"refused": str(error)}
    with open(answer_path, "w") as file:
        json.dump(answer, file)


if __name__ == "__main__":
    main(sys.argv[1])
