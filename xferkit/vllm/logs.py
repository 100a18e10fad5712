"""Puts xferkit's log under vLLM's, in a process that runs one of the connectors."""

import logging


def log_through_vllm() -> None:
    """Makes the logger `xferkit` a child of `vllm.xferkit`. Its records, with those of plugins and
    helpers, then get vLLM's level, handlers and format, also if vLLM sets those anew.

    A logger that the operator has given handlers of its own stays as it is."""
    own, adopter = logging.getLogger("xferkit"), logging.getLogger("vllm.xferkit")
    if own.handlers:
        return
    own.parent = adopter
    own.setLevel(own.level)  # Loggers remember which levels are on, and this makes them forget.
    # By default, a config file disables the loggers that exist and that it does not name.
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.partition(".")[0] == "xferkit" and isinstance(logger, logging.Logger):
            logger.disabled = adopter.disabled
