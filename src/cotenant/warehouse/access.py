"""The warehouse's private tables, which only its owner may touch."""
