"""Internal. Results in and out: imports, bundles and their verification."""
