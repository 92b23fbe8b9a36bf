"""Makes batch requests of the files that people have: JSONL, CSV, TSV, or a prompt on each line."""
