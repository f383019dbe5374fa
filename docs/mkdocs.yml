# With the docs extra: mkdocs build --strict -f docs/mkdocs.yml -d /tmp/relent-site
site_name: relent
# The site starts at the repository's root, so that the README is its front page and links to examples hold.
docs_dir: ..
exclude_docs: |
  /*
  !/README.md
  !/CHANGELOG.md
  !/LICENSE
  !/docs/
  !/examples/
  # The theme's files pass through this list too.
  !/css/
  !/img/
  !/js/
  !/search/
  __pycache__/
  /docs/*.py
  /docs/*.yml
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            extensions: [griffe_relent.py]
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            line_length: 90
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
