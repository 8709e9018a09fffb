"""Generate the tables of engines/sglang/data from SGLang's releases."""
