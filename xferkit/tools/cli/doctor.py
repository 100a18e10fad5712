"""`xferkit doctor`"""

import argparse
import sys

import attrs

from xferkit.errors import InputError
from xferkit.runtime.address import Address
from xferkit.tools.cli.output import add_json_flag, print_json, print_table
from xferkit.tools.doctor.checks import check_all
from xferkit.tools.doctor.findings import Finding


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        "--kv-transfer-config",
        "--ec-transfer-config",
        action="append",
        default=[],
        metavar="FILE",
        help="a config, or a whole vLLM transfer config: a file, or JSON text; repeatable",
    )
    parser.add_argument(
        "--peer",
        metavar="ADDRESS",
        help="also push to the connector or the vLLM instance that listens at HOST:PORT",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=10.0,
        metavar="SECONDS",
        help="how long to wait for a peer or a back end (default: 10)",
    )
    add_json_flag(parser)
    parser.add_argument(
        "--vllm",
        nargs=argparse.REMAINDER,
        metavar="ARGUMENT",
        help="last: a model and the other arguments of `vllm serve`, to check that they are served",
    )


def run(args: argparse.Namespace) -> int:
    peer = None if args.peer is None else Address.parse(args.peer)
    if args.peer is not None and not (peer and peer.port):
        raise InputError(f'--peer must be HOST:PORT, like "10.0.0.2:7400", not {args.peer!r:.80}.')
    if not 0 < args.timeout <= 3600:
        raise InputError("--timeout must be above 0 and up to 3600 seconds.")
    if args.vllm == []:
        raise InputError("--vllm needs a model, and then any other arguments of `vllm serve`.")
    if not args.config and any("kv-transfer-config" in one for one in args.vllm or ()):
        raise InputError("--kv-transfer-config is not read after --vllm. Put it before.")
    findings, bad_config = check_all(args.config, peer, args.timeout, args.vllm or ())
    failed = any(one.status == "failed" for one in findings)
    if args.json:
        print_json({"ok": not failed, "checks": [attrs.asdict(one) for one in findings]})
    else:
        print_table(("check", "result", "found"), map(_row, findings))
    sys.stdout.flush()  # A thread that is stuck on a dead mount may keep the process from ending.
    if bad_config:
        return 2
    return 1 if failed else 0


def _row(finding: Finding) -> tuple[str, str, str]:
    status = "FAILED" if finding.status == "failed" else finding.status
    return finding.check, status, finding.found + (f"\nFix: {finding.fix}" if finding.fix else "")
