site_name: cl_replay
site_description: Concurrent, sequential and hybrid replay for continual learning
use_directory_urls: false
strict: true
hooks: [scripts/site_hooks.py]
extra_css: [site.css]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

theme:
  name: material
  font: false # So that a page loads nothing from elsewhere.
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_source: false

markdown_extensions:
  - tables
  - toc: {permalink: true, toc_depth: 2}
  - pymdownx.superfences
  - pymdownx.highlight
  - pymdownx.arithmatex: {generic: true}

nav:
  - Get started:
      - Overview: index.md
      - Tutorial: tutorial.md
  - Concepts: concepts.md
  - Guides:
      - Run, resume and predict: running.md
      - Give it your data: data.md
      - Learn from photos: photos.md
      - Keep a classifier up to date: tables.md
      - Use a pretrained backbone: pretrained.md
      - Replay online: online.md
      - Write a method: write-a-method.md
      - Compare and tune methods: experiments.md
      - Make tables and plots: reports.md
      - Watch runs in W&B: wandb.md
      - Use your own training code: integrations.md
      - Fine-tune a language model: language.md
      - Use GPUs and clusters: scaling.md
      - Linear theory: linear.md
  - Results:
      - What we found: results.md
      - Published figures: published.md
      - Speed: speed.md
      - How the studies were run: studies.md
  - Reference:
      - Methods and their parts: replay.md
      - Metrics: metrics.md
      - API:
          - cl_replay: api/cl_replay.md
          - cl_replay.replay: api/replay.md
          - cl_replay.data: api/data.md
          - cl_replay.models: api/models.md
          - cl_replay.training: api/training.md
          - cl_replay.integrations: api/integrations.md
          - cl_replay.linear: api/linear.md
          - cl_replay.metrics: api/metrics.md
      - Changelog: changelog.md
      - Development: development.md
not_in_nav: examples/*
