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
  - Privacy and its limits: privacy.md
  - Guides:
      - Use your own data: your-data.md
      - Train a model privately: private-training.md
      - Ask about a confidential document: protect.md
      - Run sweeps: sweeps.md
      - Audit a mechanism: audit.md
      - Extend dpjax: extending.md
  - Families:
      - In-context learning: noisyhead.md
      - Attention: attention.md
      - Associative memory: memory.md
      - Questions about noisy text: text.md
      - Answering from private records: generation.md
  - Evidence:
      - Results: results.md
      - Claims: claims.md
      - Performance: performance.md
  - Reference:
      - Stored formats: formats.md
      - API: api.md
      - Development: development.md
      - Changelog: CHANGELOG.md
