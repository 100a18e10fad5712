"""`XferkitConnector`: KV cache through storage, and from prefill to decode."""
