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
  - Quick start: index.md
  - vLLM:
      - vllm.md
      - disaggregation.md
      - proxy.md
      - encoder.md
      - migration.md
  - Back ends:
      - backends.md
      - tiers.md
      - memory.md
      - redis.md
      - s3.md
      - hf3fs.md
      - mooncake-store.md
      - push.md
      - gpu.md
      - uva-toolkit.md
  - Production:
      - operations.md
      - cache.md
      - kubernetes.md
      - troubleshooting.md
      - guarantees.md
      - security.md
      - performance.md
      - hardware.md
  - Extending:
      - plugin-guide.md
      - contracts.md
      - conformance.md
      - adapters.md
  - Reference:
      - config.md
      - limits.md
      - formats.md
      - architecture.md
      - contributing.md
