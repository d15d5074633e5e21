site_name: dpjax
site_description: Differential privacy inside attention and memory models, in JAX
strict: true
use_directory_urls: false
hooks: [scripts/front_page.py]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
nav:
  - Start: index.md
  - Tutorial: tutorial.md
  - How to:
      - Add a method and make a figure: methods.md
      - Train a model privately: private-training.md
      - Release a model from a table: tables.md
      - Release slots from texts: embeddings.md
      - Find a bug in a mechanism: audit.md
      - Ask about a confidential PDF: protect.md
      - Run and resume sweeps: sweeps.md
      - Use devices and clusters: scale.md
      - Add an experiment or a claim: experiments.md
      - Add a family: families.md
      - Train a reader: training.md
  - Families:
      - NoisyHead: noisyhead.md
      - Private attention: attention.md
      - Associative memory: memory.md
      - Question answering: text.md
      - Answering from private records: generation.md
  - Evidence:
      - Results: results.md
      - Claims: claims.md
      - Performance: performance.md
  - Reference:
      - Guarantees and their limits: privacy.md
      - What a method gets and returns: contracts.md
      - Files and limits: files.md
      - Stored formats: formats.md
      - BRACE's proof: memory-proof.md
      - API: api.md
      - Development: development.md
