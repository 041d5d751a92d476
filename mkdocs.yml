site_name: tensorbind
site_description: ONNX inference through named zero-copy tensors

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, toc.follow]

nav:
  - index.md
  - install.md
  - onnxruntime.md
  - Running models: [predictor.md, configuration.md, frames.md, passes.md, examples.md, memory.md, tensor.md, gpu.md]
  - Sequences: [ragged.md, state.md, generation.md]
  - At scale: [pools.md, serving.md, pipelines.md, arrow.md]
  - Tools: [cli.md, paddle.md, paddle-compatibility.md]
  - Look-up: [performance.md, coming-from.md, reference.md]
  - Contributing: [architecture.md, development.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [sdk]
          options:
            filters: ["!^_", "!^model_config$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
