"""Discovery, indexing and reading of training datasets."""
