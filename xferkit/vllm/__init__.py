"""The vLLM adapters: the only code that imports vLLM."""


def register() -> None:
    """Makes the connectors known by name. vLLM calls this in every process, maybe twice."""
