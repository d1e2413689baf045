site_name: thesis-ext
site_dir: build/site
use_directory_urls: false  # So that the pages also open straight from the folder.
hooks: [tools/site_pages.py]
watch: [README.md, CHANGELOG.md, examples, thesis_ext]

nav:
  - Home: index.md
  - Installing: install.md
  - Recipes: recipes.md
  - Choosing options: options.md
  - Guides:
      - Projection: projection.md
      - Surfaces and tables: surfaces.md
      - Robustness: robustness.md
      - The bottleneck: bottleneck.md
      - Forecasting: forecasting.md
      - Reading tables: reading-tables.md
      - Generalization bounds: bounds.md
      - CUDA kernels: cuda.md
  - API reference:
      - Projection: api/projection.md
      - Surfaces and tables: api/surfaces.md
      - Robustness: api/robustness.md
      - Bottleneck: api/bottleneck.md
      - Forecasting: api/forecasting.md
      - Bounds: api/bounds.md
  - Benchmarks: benchmarks.md
  - The thesis:
      - Running its experiments: reproduce.md
      - Chapter 3: reproducing-chapter-3.md
      - Chapter 4: reproducing-chapter-4.md
  - Architecture: architecture.md
  - Contributing: contributing.md
  - Changelog: changelog.md

not_in_nav: |
  /examples/
  /license.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # Or else every page would fetch its fonts from another site.
  features: [content.code.copy, navigation.footer, toc.integrate]
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # The anchors that GitHub makes.

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # The sources are parsed and not imported. The lazy names are found through their imports for type checkers.
            allow_inspection: false
            extensions: [griffe_sphinx]  # Reads the `#:` comments on fields.
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false, warn_missing_types: false}
            filters: ["!^_"]
            line_length: 110
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false
            show_symbol_type_toc: true
