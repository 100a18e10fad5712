site_name: xferkit
theme: readthedocs
strict: true
validation:
  nav:
    omitted_files: warn
  links:
    anchors: warn
exclude_docs: |
  /generate_config.py
  /examples/
  __pycache__
nav:
  - Start: index.md
  - Guides for vLLM:
      - vllm.md
      - disaggregation.md
      - proxy.md
      - encoder.md
      - kv-events.md
      - migration.md
  - Guides to back ends:
      - backends.md
      - tiers.md
      - memory.md
      - file.md
      - redis.md
      - s3.md
      - mooncake-store.md
      - hf3fs.md
  - Guides for production:
      - operations.md
      - cache.md
      - security.md
      - kubernetes.md
      - sizing.md
      - troubleshooting.md
  - Guides for programmers:
      - python.md
      - push.md
      - gpu.md
      - packing.md
      - uva-toolkit.md
      - adapters.md
      - plugin-guide.md
      - conformance.md
  - Reference:
      - config.md
      - models.md
      - guarantees.md
      - limits.md
      - contracts.md
      - performance.md
      - hardware.md
  - Internals:
      - architecture.md
      - formats.md
      - contributing.md
