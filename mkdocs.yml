site_name: latentmix
site_description: Latent-variable models on JAX
# So that the pages also open from disk.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/examples_section.py]
            docstring_style: google
            # One line may describe several arguments, and attributes that `fit` sets have no annotation.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Home: index.md
      - choosing.md
      - scikit-learn.md
      - migrating.md
  - Data:
      - frames.md
      - missing-data.md
      - embeddings.md
      - scale.md
  - Models:
      - families.md
      - covariates.md
      - constraints.md
      - variational.md
      - hmm.md
      - state-space.md
      - factors.md
      - item-response.md
      - topics.md
      - neural.md
  - Fitting:
      - fitting.md
      - search.md
      - long-runs.md
      - compilation.md
      - gpu.md
      - saving.md
      - optax.md
      - precision.md
  - Results:
      - diagnostics.md
      - plots.md
      - selection.md
      - bootstrap.md
  - Extending:
      - own-family.md
      - own-model.md
      - own-method.md
      - gradients.md
      - architecture.md
  - Look-up:
      - api.md
      - reference.md
      - benchmarks.md
