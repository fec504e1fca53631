# `make docs` builds the site. docs/site_layout.py chooses the pages and makes the navigation.
site_name: portackpt
site_dir: build/site
use_directory_urls: false  # so that the pages also open without a server
strict: true
hooks: [docs/site_layout.py]

validation:
  absolute_links: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false  # the default fonts come from the network
  features: [content.code.copy, navigation.footer, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # These are the anchors that GitHub gives to headings, so that a link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search:
      separator: '[\s\-.,:;()/]+'  # so that "restore" finds "portackpt.restore"
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # it reads the source, and needs neither torch nor the core
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
