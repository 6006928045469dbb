site_name: keras-snapshot
site_description: Snapshot ensembles for Keras 3
theme: readthedocs

nav:
  - index.md
  - Train:
      - one_line.md
      - pretrained.md
      - training.md
      - choosing.md
      - schedules.md
      - diversity.md
      - momentum.md
      - resuming.md
      - own_loop.md
      - distribution.md
  - Use:
      - ensemble.md
      - tuning.md
      - conformal.md
      - report.md
      - serving.md
  - Measured:
      - results.md
      - paper.md
      - speed.md
  - Look up:
      - troubleshooting.md
      - store.md
      - reference.md

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
