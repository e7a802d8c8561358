site_name: tynx
site_description: The ONNX runtime that trains
site_dir: out/manual
strict: true
# So that the built pages open from a folder, with no server.
use_directory_urls: false

# A new page in docs/ needs one line here, or the build fails. tools/manual adds the reference.
nav:
  - Start:
      - index.md
      - getting-started.md
      - cli.md
      - benchmarks.md
  - Run:
      - onnx.md
      - onnx-runtime.md
      - quantizing.md
      - language-models.md
      - operators.md
  - Train:
      - fine-tuning.md
      - lora.md
      - training.md
      - capture.md
      - pytorch.md
      - rl.md
      - distributed.md
  - Deploy:
      - minimal-install.md
      - export.md
      - converting.md
      - embedded.md
      - formats.md
  - Extend:
      - backends.md
      - add-ons.md
      - primitives.md
      - primitives-quantized.md
      - architecture.md
      - cpu.md
      - gpu.md
      - contributing.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - tools/manual/examples.py
  - tools/manual/reference.py

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.footer, content.code.copy, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: black }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: black }

extra_css: [manual.css]

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
