"""The conformance suite: proves that a plugin cannot corrupt, hang or leak."""
