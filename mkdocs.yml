site_name: jax_fmha
site_description: Fused attention and quantized matmuls for JAX
site_dir: build/site
strict: true
# The built pages then also open straight from the disk.
use_directory_urls: false
exclude_docs: _site/*.py
hooks: [docs/_site/hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, jax_fmha]
extra_css: [_site/style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # Or each page would load fonts from Google.
  icon:
    logo: material/lightning-bolt
  features:
    - content.code.copy
    - navigation.footer
    - navigation.tabs
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Light mode }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # It reads the source, and imports nothing.
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_", "^__(call|getitem)__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Guide:
      - guide/quick-start.md
      - guide/existing-models.md
      - guide/attention.md
      - guide/custom-functions.md
      - guide/decoding.md
      - guide/quantization.md
      - guide/troubleshooting.md
  - Examples:
      - examples/training.md
      - examples/recipes.md
      - examples/experts.md
      - examples/language-model.md
  - Topics:
      - topics/override.md
      - topics/flax.md
      - topics/serving.md
      - topics/parallelism.md
      - topics/transformations.md
      - topics/quantized-layers.md
      - topics/checkpoints.md
      - topics/8-bit.md
      - topics/gemm.md
      - topics/deployment.md
  - API:
      - api/attention.md
      - api/serving.md
      - api/quantization.md
      - api/flax.md
      - api/tools.md
  - Reference:
      - reference/performance.md
      - reference/accuracy.md
      - reference/gpus.md
      - reference/differences.md
      - reference/interface.md
      - reference/custom-functions.md
      - reference/quantization.md
      - reference/limits.md
      - reference/command-line.md
      - reference/glossary.md
      - changelog.md
  - Internals:
      - internals/architecture.md
      - Attention kernels:
          - internals/forward-kernel.md
          - internals/backward-kernel.md
          - internals/score-chain.md
          - internals/warp-kernels.md
          - internals/serving-kernels.md
          - internals/wide-heads.md
          - internals/tangent-kernel.md
          - internals/8-bit-attention.md
      - Matmul kernels:
          - internals/matmul-kernels.md
          - internals/8-bit-matmul.md
      - Development:
          - contributing.md
          - internals/testing.md
          - internals/adding-a-feature.md
