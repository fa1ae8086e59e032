# Zensical's settings. build_site.py adds the pages and the navigation.
site_name: opreg
site_description: Write an operator's contract once.
docs_dir: pages
site_dir: html
extra_css: [site.css]
theme:
  font: false  # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.indexes, navigation.prune, navigation.tabs]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: lucide/moon, name: Dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: lucide/sun, name: Light}
plugins:
  - search:
      # So that "rms" finds AddRmsNorm and add_rms_norm.
      separator: '[\s\-_.,:!=\[\]()"`/]+|(?!\b)(?=[A-Z][a-z])|&[lg]t;'
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
markdown_extensions:
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - tables
  - toc: {permalink: true}
validation:
  invalid_links: true
  invalid_link_anchors: true
