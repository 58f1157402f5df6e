site_name: triad_mlflow
site_description: Model governance for MLflow
use_directory_urls: false  # Lets the built pages be opened without a server.
theme:
  name: readthedocs
  highlightjs: false

nav:
  - index.md
  - tutorial.md
  - glossary.md
  - Models:
      - wrapping-a-model.md
      - pipelines.md
      - reasons.md
      - serving.md
  - Governance:
      - gate.md
      - report.md
      - audit-log.md
      - monitoring.md
  - Method and results:
      - method.md
      - worked-example.md
      - validation.md
      - performance.md
  - Reference:
      - reference.md
      - api.md
      - data-files.md
      - artifact.md
      - architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
