site_name: cudabind
site_description: Safe, thin CUDA and NCCL objects for Python, and the threads that keep a GPU training
strict: true
use_directory_urls: false  # so that the site also opens from files
hooks: [docs/hooks.py]
exclude_docs: "*.py"
not_in_nav: /samples/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # the engine's names come from its stub
            annotations_path: brief
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Overview: index.md
  - Start here:
      - installing.md
      - build-a-framework.md
      - move-a-torch-script.md
      - measure-something.md
      - coming-from.md
  - One device:
      - core.md
      - kernels.md
      - memory.md
      - transfers.md
      - weights.md
      - workspaces.md
      - libraries.md
      - interop.md
  - Several devices:
      - communicators.md
      - joining.md
      - failures.md
      - processes.md
  - Data:
      - sources.md
      - files.md
      - prefetching.md
  - Training:
      - training.md
      - optimizers.md
      - snapshots.md
      - torch.md
      - workers.md
      - exchanges.md
  - Debugging:
      - races.md
      - tracing.md
  - Reference:
      - api.md
      - api-train.md
      - api-torch.md
      - performance.md
      - changelog.md
      - contributing.md
