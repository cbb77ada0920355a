site_name: latentmix
site_description: Latent-variable models on JAX
# So that the pages also open from disk.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/

hooks: [docs/tools/site_hooks.py]
extra_css: [site.css]

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.footer, toc.integrate, content.code.copy, search.highlight]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.arithmatex:
      generic: true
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
            extensions: [docs/tools/docstring_examples.py]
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
  - Getting started:
      - Home: index.md
      - start/first-fit.md
      - start/ideas.md
      - start/choosing.md
      - start/scikit-learn.md
      - start/migrating.md
  - Guides:
      - Prepare the data:
          - guides/frames.md
          - guides/missing-data.md
          - guides/embeddings.md
      - Fit:
          - guides/fitting.md
          - guides/constraints.md
          - guides/many-fits.md
          - guides/optax.md
          - guides/gradients.md
      - Judge the result:
          - guides/diagnostics.md
          - guides/selection.md
          - guides/reports.md
          - guides/bootstrap.md
          - guides/plots.md
      - Use the fit:
          - guides/anomalies.md
          - guides/imputation.md
          - guides/streams.md
          - guides/adaptation.md
          - guides/tagging.md
          - guides/pipelines.md
      - Run at scale:
          - guides/long-runs.md
          - guides/scale.md
          - guides/gpu.md
          - guides/saving.md
  - Models:
      - models/kmeans.md
      - models/families.md
      - models/positive.md
      - models/nesting.md
      - models/covariates.md
      - models/variational.md
      - models/hmm.md
      - models/switching.md
      - models/state-space.md
      - models/changing-dynamics.md
      - models/factors.md
      - models/item-response.md
      - models/topics.md
      - models/neural.md
  - Extending:
      - extending/own-family.md
      - extending/own-model.md
      - extending/own-method.md
      - extending/own-loop.md
  - Reference:
      - reference/api.md
      - reference/docstrings.md
      - reference/glossary.md
      - reference/combinations.md
      - reference/benchmarks.md
      - reference/file-format.md
  - Internals:
      - internals/search.md
      - internals/degeneracy.md
      - internals/precision.md
      - internals/compilation.md
      - internals/architecture.md
      - internals/development.md
