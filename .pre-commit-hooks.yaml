- id: vramfit
  name: vramfit gate
  description: Check that the launches in vramfit.yaml will start on their GPUs.
  entry: vramfit gate
  language: python
  language_version: python3.15
  pass_filenames: false
  files: \.(sh|bash|ya?ml|json|env)$
