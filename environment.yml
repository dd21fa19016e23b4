# From the checkout: conda env create -f environment.yml
# The dependencies are listed in pyproject.toml.
name: mechlib
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - torch==2.13.0
      - --editable .[dev]
