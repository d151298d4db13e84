site_name: jaxaccel
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            filters: ["!^_", "^__call__$"]
nav:
  - README.md
  - Inference:
      - docs/faster.md
      - docs/accelerate.md
      - docs/calibration.md
      - docs/convolutions.md
      - docs/fusion.md
      - docs/sharding.md
      - docs/saving.md
      - docs/shipping.md
  - Training and costs:
      - docs/training.md
      - docs/tape.md
      - docs/profile.md
      - docs/memory.md
  - Text models:
      - docs/text.md
      - docs/models.md
      - docs/command-line.md
      - docs/devices.md
  - Reference:
      - docs/api.md
      - docs/pipeline.md
      - docs/formats.md
      - docs/file-formats.md
      - docs/kernels.md
      - docs/accelerators.md
      - docs/limits.md
      - docs/performance.md
      - CHANGELOG.md
  - Contributing:
      - docs/architecture.md
      - docs/development.md
