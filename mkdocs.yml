site_name: histovault
site_description: A feature store and model registry for computational pathology
theme:
  name: readthedocs
  highlightjs: false
use_directory_urls: false
hooks: [docs/hooks/command_reference.py]
exclude_docs: hooks/
markdown_extensions:
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [core, stores, registry]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            members_order: source
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - embedding.md
  - slides.md
  - tissue.md
  - encoders.md
  - tables.md
  - training.md
  - aggregators.md
  - audit.md
  - permutation-test.md
  - registry.md
  - plugins.md
  - moving.md
  - formats.md
  - commands.md
  - api.md
  - benchmarks.md
  - architecture.md
