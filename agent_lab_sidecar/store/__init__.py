"""Run files, check files and the index derived from them."""
