- id: gradsan
  name: gradsan check
  description: Find faults in the use of PyTorch's autograd, without running the code
  entry: gradsan check --force-exclude
  language: python
  types_or: [python, jupyter]
  # One process sees all the files, so that a function is judged by its real caller.
  require_serial: true
  # `check` never imports torch, so the hook's environment does without it.
  additional_dependencies: [--no-deps, rich>=13, pathspec>=0.12]
